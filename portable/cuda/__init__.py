"""Kernels for NVIDIA GPUs: the Metal sources as CUDA, and one scan on tensor cores."""
