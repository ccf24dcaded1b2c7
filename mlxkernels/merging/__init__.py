"""Merging an adapter into a checkpoint on disk. The public name is `mk.merge_adapter`."""
