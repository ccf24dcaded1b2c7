"""mlx-lm integration."""

from mlxkernels.lm.cache.paged import paged_cache
from mlxkernels.lm.cache.prefixes import PrefixCache
from mlxkernels.lm.cache.trimming import rollback
from mlxkernels.lm.patching.patch import Patch, patch
from mlxkernels.lm.speculation.load_mtp import load_mtp
from mlxkernels.lm.speculation.speculate import speculate

__all__ = ["Patch", "PrefixCache", "load_mtp", "paged_cache", "patch", "rollback", "speculate"]
