"""mlx-lm integration."""

from mlxkernels.lm.patching import Patch, patch
from mlxkernels.lm.prefixes import PrefixCache
from mlxkernels.lm.trimming import rollback

__all__ = ["Patch", "PrefixCache", "patch", "rollback"]
