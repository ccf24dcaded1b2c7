"""The gated delta rule's Metal kernels. `forward` and `backward` choose and launch them."""

from mlxkernels.metal.gated_delta.first_use import probe, specialisation

__all__ = ["probe", "specialisation"]
