"""Mamba's selective scan in Metal."""
