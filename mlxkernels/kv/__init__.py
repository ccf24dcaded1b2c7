"""The paged KV cache. Its public names are `mk.KVCache` and `mk.Rope`."""
