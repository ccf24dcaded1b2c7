"""mlx-lm integration."""

from mlxkernels.lm.paged import paged_cache
from mlxkernels.lm.patching import Patch, patch
from mlxkernels.lm.prefixes import PrefixCache
from mlxkernels.lm.speculation.load_mtp import load_mtp
from mlxkernels.lm.speculation.speculate import speculate
from mlxkernels.lm.trimming import rollback

__all__ = ["Patch", "PrefixCache", "load_mtp", "paged_cache", "patch", "rollback", "speculate"]
