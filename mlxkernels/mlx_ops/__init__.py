"""The "mlx" back end: plain MLX ops, which run under every MLX transformation."""
