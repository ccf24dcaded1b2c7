"""Softmax attention, on arrays or on pages."""
