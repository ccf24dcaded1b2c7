"""Mamba-2's scan in Metal."""
