"""The private op that prepares keys and values for a cache."""
