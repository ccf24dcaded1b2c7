"""The "jax" back end, which is the portable layer: C++ kernels on a CPU, and XLA on any device."""
