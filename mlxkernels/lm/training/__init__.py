"""What the patch and `mlxkernels lm lora` change in mlx-lm's trainer."""
