"""Attention in Metal."""
