"""The "jax" back end: XLA on any device, and C++ kernels on a CPU."""
