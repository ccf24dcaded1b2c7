"""Each op written once, for any array namespace: `jax.numpy` or `mlx.core`."""
