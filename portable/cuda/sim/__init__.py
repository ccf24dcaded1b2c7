"""Runs the CUDA kernels on a CPU, in the runtime of the Metal simulator."""
