"""The selective scan's Metal kernels. `forward` and `backward` choose and launch them."""

from mlxkernels.metal.mamba import plausible

__all__ = ["plausible"]
