"""The ways to launch a CUDA kernel: from JAX, and from MLX."""
