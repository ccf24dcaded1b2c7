"""The sum of a weight and an adapter, in array operations."""
