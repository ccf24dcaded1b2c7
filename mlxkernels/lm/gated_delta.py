"""Where mlx-lm runs the gated delta rule.

Every model calls `gated_delta_update`, which computes the gates and then looks up one of two
recurrences. The layers that we know are replaced whole. Replacing those two reaches any other.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlxkernels.algorithms import gated_delta as rule
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm import patch_targets, rivals
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call

_MODELS = ("qwen3_next", "qwen3_5", "olmo_hybrid", "kimi_linear", "kimi_k3", "bailing_moe_v3")
_ENTRY = "gated_delta_update"
_RECURRENCES = ("gated_delta_ops", "gated_delta_kernel")
_OPTIONS = rule.Options()


def _replacement(stock: Callable[..., Any] | None = None) -> Callable[..., tuple[Array, Array]]:
    def recurrence(
        q: Array,
        k: Array,
        v: Array,
        g: Array,
        beta: Array,
        state: Array | None = None,
        mask: Array | None = None,
    ) -> tuple[Array, Array]:
        inputs = rule.Inputs(q, k, v, g, beta, state, mask)
        y, last = dispatch.run(Call(rule.OP, inputs, _OPTIONS, rivals=rivals.rows))
        return y.astype(q.dtype), last

    recurrence.stock = stock  # type: ignore[attr-defined]
    return recurrence


def find() -> patch_targets.Site:
    module = patch_targets.module("models.gated_delta")
    for name in _RECURRENCES:
        patch_targets.require_parameters(module, name, _replacement())
        patch_targets.require_call(module, _ENTRY, name)
    for model in _MODELS:
        if getattr(patch_targets.module(f"models.{model}"), _ENTRY, None) is not getattr(
            module, _ENTRY
        ):
            raise patch_targets.Changed(f"{model} no longer uses {module.__name__}.{_ENTRY}")
    _require_same_rule(module.gated_delta_ops)
    summary = f"{' and '.join(_RECURRENCES)} run on mlxkernels.gated_delta_update"
    changes = [(module, name, _replacement(getattr(module, name))) for name in _RECURRENCES]
    return patch_targets.Site(summary, changes)


def _require_same_rule(stock: Callable[..., Any]) -> None:
    """A new state layout or gate convention would keep the signature, so compare results."""
    mx, random = namespace("mlx"), np.random.default_rng(0)
    shapes = (1, 2, 2, 4), (1, 2, 2, 4), (1, 2, 4, 3), (1, 2, 4), (1, 2, 4), (1, 4, 3, 4)
    q, k, v, g, beta, state = (mx.array(random.random(shape, np.float32)) for shape in shapes)
    inputs = rule.Inputs(q, k, v, g, beta, state, None)
    expected = rule.stepwise(mx, inputs, _OPTIONS)
    try:
        pairs = zip(stock(q, k, v, g, beta, state), expected, strict=True)
        same = all(a.shape == b.shape and mx.allclose(a, b, atol=1e-2) for a, b in pairs)
    except (TypeError, ValueError, IndexError):
        same = False
    if not same:
        raise patch_targets.Changed("its gated_delta_ops computes something else than ours")
