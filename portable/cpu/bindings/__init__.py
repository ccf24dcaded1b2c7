"""The three ways to call a C++ kernel: as an MLX primitive, from XLA, and directly."""
