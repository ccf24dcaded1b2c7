"""Stand-ins for the steps of mlx-lm's sampler that sort or draw from the whole vocabulary."""

from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.dense.functions import LEAST_VOCABULARY
from mlxkernels.lm.dense.standing_in import Ours, as_tokens, first, is_rows, natively, stand_in
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.ops.rowwise.sampling import KEEP_TOP, PICK, Draws, Logits, Top


def _fits(x: Array) -> bool:
    """Under a transformation MLX's own steps stay, since ours have no derivative."""
    return is_rows(x) and x.shape[-1] >= LEAST_VOCABULARY and not mlx_probe().may_be_tracing()


def _greedy(logprobs: Array) -> Any:
    if not _fits(logprobs):
        return None
    return first(natively(PICK, Draws(as_tokens(logprobs)), 1.0), logprobs.shape[:-1])


def _categorical(logits: Array, temp: float) -> Any:
    if not _fits(logits) or not isinstance(temp, float | int) or not temp > 1e-30:
        return None
    rows = as_tokens(logits)
    uniform = namespace("mlx").random.uniform(shape=rows.shape[:2])
    return first(natively(PICK, Draws(rows, uniform), float(temp)), logits.shape[:-1])


def by_number(logprobs: Array, top_k: object) -> Top | None:
    """What `apply_top_k` keeps, or None for an argument that is left to it."""
    return Top(number=top_k) if isinstance(top_k, int) and 0 < top_k < logprobs.shape[-1] else None


def by_mass(logprobs: Array, top_p: object) -> Top | None:
    """The same for `apply_top_p`."""
    return Top(mass=top_p) if isinstance(top_p, float) and 0 < top_p < 1 else None


def _kept(logprobs: Array, top: Top | None) -> Any:
    return top and first(natively(KEEP_TOP, Logits(as_tokens(logprobs)), top), logprobs.shape)


def _top_k(logprobs: Array, top_k: int) -> Any:
    return _kept(logprobs, by_number(logprobs, top_k)) if _fits(logprobs) else None


def _top_p(logprobs: Array, top_p: float) -> Any:
    return _kept(logprobs, by_mass(logprobs, top_p)) if _fits(logprobs) else None


DIGESTS = {
    "greedy_sampler": "3d53a8c9",
    "categorical_sampling": "4a4c20c5",
    "apply_top_k": "c80ba5f8",
    "apply_top_p": "f4b56ecb",
}
_STEPS: dict[str, Ours] = {
    "greedy_sampler": _greedy,
    "categorical_sampling": _categorical,
    "apply_top_k": _top_k,
    "apply_top_p": _top_p,
}


def find() -> patch_targets.Site:
    owner, generate = patch_targets.module("sample_utils"), patch_targets.module("generate")
    changes = []
    for name, ours in _STEPS.items():
        digests.require_definition(owner, name, DIGESTS[name])
        stock = getattr(owner, name)
        holders = [x for x in (owner, generate) if getattr(x, name, None) is stock]
        changes += [(holder, name, stand_in(stock, ours)) for holder in holders]
    return patch_targets.Site("on a CPU, the sampler runs on C++ kernels", changes)
