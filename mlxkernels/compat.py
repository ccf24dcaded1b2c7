"""Other libraries' signatures and layouts, for porting a model. They take MLX, JAX or NumPy arrays.

An option that we lack raises `UnsupportedError`.
"""

from mlxkernels._compat.fla import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
)

__all__ = ["chunk_gated_delta_rule", "chunk_kda", "fused_recurrent_gated_delta_rule"]
