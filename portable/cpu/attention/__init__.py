"""Attention in C++."""
