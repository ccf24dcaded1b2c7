"""Sequence-mixing kernels for hybrid language models: one call a layer, on any device.

The public API is `__all__`. Importing it loads neither MLX nor JAX.
"""

from mlxkernels import compat, device, lm
from mlxkernels._errors import FallbackWarning, UnsupportedError
from mlxkernels._explain import Explanation, explain
from mlxkernels.kv.cache import KVCache
from mlxkernels.kv.rope import Rope
from mlxkernels.lm import Patch, patch
from mlxkernels.ops.attention import attention
from mlxkernels.ops.causal_conv1d import causal_conv1d
from mlxkernels.ops.gated_delta import gated_delta_update
from mlxkernels.ops.selective_scan import selective_scan
from mlxkernels.ops.ssd import ssd

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "FallbackWarning",
    "KVCache",
    "Patch",
    "Rope",
    "UnsupportedError",
    "attention",
    "causal_conv1d",
    "compat",
    "device",
    "explain",
    "gated_delta_update",
    "lm",
    "patch",
    "selective_scan",
    "ssd",
]
