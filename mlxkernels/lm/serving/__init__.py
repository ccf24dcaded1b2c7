"""What the patch changes in mlx-lm's server."""
