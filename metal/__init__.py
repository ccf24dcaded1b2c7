"""The "metal" back end: Metal kernels, run through `mx.fast.metal_kernel`."""
