"""The gated delta rule's Metal kernels."""

from mlxkernels.metal.gated_delta.launch import run
from mlxkernels.metal.gated_delta.variants import (
    VARIANTS,
    preferred,
    probe,
    refusal,
    specialisation,
)

__all__ = ["VARIANTS", "preferred", "probe", "refusal", "run", "specialisation"]
