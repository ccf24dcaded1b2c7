"""Rotating and quantizing new keys and values in Metal."""
