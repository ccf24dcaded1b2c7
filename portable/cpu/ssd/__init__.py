"""Mamba-2's scan in C++."""
