"""mlx-lm integration."""

from mlxkernels.lm.patching import Patch, patch

__all__ = ["Patch", "patch"]
