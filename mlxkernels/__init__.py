"""Sequence-mixing kernels for hybrid language models: one call a layer, on any device.

The public API is `__all__`. Importing it loads neither MLX nor JAX.
"""

from mlxkernels import compat, device
from mlxkernels._errors import FallbackWarning, UnsupportedError
from mlxkernels._explain import Explanation, explain
from mlxkernels.lm import Patch, patch
from mlxkernels.ops.gated_delta import gated_delta_update

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "FallbackWarning",
    "Patch",
    "UnsupportedError",
    "compat",
    "device",
    "explain",
    "gated_delta_update",
    "patch",
]
