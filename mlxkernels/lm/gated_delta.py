"""Where mlx-lm runs the gated delta rule.

Every model calls `gated_delta_update`, which computes the gates and then looks up one of two
recurrences. Replacing those two reaches models that are already built, and leaves each model's gate
formula to mlx-lm.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlxkernels._arrays import Array, namespace
from mlxkernels._math import gated_delta as rule
from mlxkernels.lm import recording, sites
from mlxkernels.ops.gated_delta import gated_delta_update

_MODELS = ("qwen3_next", "qwen3_5", "olmo_hybrid", "kimi_linear", "kimi_k3", "bailing_moe_v3")
_ENTRY = "gated_delta_update"
_RECURRENCES = ("gated_delta_ops", "gated_delta_kernel")


def _recurrence(kernel: Callable[..., Any] | None) -> Callable[..., tuple[Array, Array]]:
    """`kernel` is the stock function, if the one that is replaced is a Metal kernel."""

    def recurrence(
        q: Array,
        k: Array,
        v: Array,
        g: Array,
        beta: Array,
        state: Array | None = None,
        mask: Array | None = None,
    ) -> tuple[Array, Array]:
        tokens = {"q": q, "k": k, "v": v, "gamma": g, "beta": beta}
        stock = None if kernel is None else lambda call: kernel(*call.inputs[:6])
        y, state = recording.run(gated_delta_update, tokens, state, mask, stock)
        return y.astype(q.dtype), state

    return recurrence


def find() -> sites.Site:
    module = sites.module("models.gated_delta")
    for name in _RECURRENCES:
        sites.require_parameters(module, name, _recurrence(None))
        sites.require_call(module, _ENTRY, name)
    for model in _MODELS:
        if getattr(sites.module(f"models.{model}"), _ENTRY, None) is not getattr(module, _ENTRY):
            raise sites.Changed(f"{model} no longer uses {module.__name__}.{_ENTRY}")
    _require_same_rule(module.gated_delta_ops)
    summary = f"{' and '.join(_RECURRENCES)} run on mlxkernels.gated_delta_update"
    replacements = _recurrence(None), _recurrence(module.gated_delta_kernel)
    return sites.Site(summary, [(module, *x) for x in zip(_RECURRENCES, replacements, strict=True)])


def _require_same_rule(stock: Callable[..., Any]) -> None:
    """A new state layout or gate convention would keep the signature, so compare results."""
    mx, random = namespace("mlx"), np.random.default_rng(0)
    shapes = (1, 2, 2, 4), (1, 2, 2, 4), (1, 2, 4, 3), (1, 2, 4), (1, 2, 4), (1, 4, 3, 4)
    q, k, v, g, beta, state = (mx.array(random.random(shape, np.float32)) for shape in shapes)
    inputs = rule.Inputs(q, k, v, g, beta, state, None)
    expected = rule.stepwise(mx, inputs, rule.Options(False, 1.0, False))
    try:
        pairs = zip(stock(q, k, v, g, beta, state), expected, strict=True)
        same = all(a.shape == b.shape and mx.allclose(a, b, atol=1e-2) for a, b in pairs)
    except (TypeError, ValueError, IndexError):
        same = False
    if not same:
        raise sites.Changed("its gated_delta_ops computes something else than ours")
