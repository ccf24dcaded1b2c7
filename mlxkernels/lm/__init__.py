"""mlx-lm integration."""

from mlxkernels.lm.paged import paged_cache
from mlxkernels.lm.patching import Patch, patch
from mlxkernels.lm.prefixes import PrefixCache
from mlxkernels.lm.trimming import rollback

__all__ = ["Patch", "PrefixCache", "paged_cache", "patch", "rollback"]
