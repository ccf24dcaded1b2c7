"""Where mlx-lm runs the gated delta rule.

Every model calls `gated_delta_update`, which computes the gates and then looks up one of two
recurrences. Replacing those two reaches models that are already built, and leaves each model's gate
formula to mlx-lm. The layers of Qwen and Kimi Linear are replaced whole, and call the op directly.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mlxkernels.algorithms import gated_delta as rule
from mlxkernels.algorithms.sequence import first_state
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.op import Results
from mlxkernels.lm import patch_targets
from mlxkernels.rollback import recording

_MODELS = ("qwen3_next", "qwen3_5", "olmo_hybrid", "kimi_linear", "kimi_k3", "bailing_moe_v3")
_ENTRY = "gated_delta_update"
_RECURRENCES = ("gated_delta_ops", "gated_delta_kernel")
_OPTIONS = rule.Options()


def _recurrence(kernel: Callable[..., Any] | None) -> Callable[..., tuple[Array, Array]]:
    """`kernel` is the stock function, if the one that is replaced is a Metal kernel."""

    def stock(inputs: rule.Inputs[Array]) -> Any:
        assert kernel is not None
        return kernel(inputs.q, inputs.k, inputs.v, inputs.gamma, inputs.beta, inputs.state)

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
        y, state = recording.run(rule.OP, inputs, _OPTIONS, kernel and stock)
        return y.astype(q.dtype), state

    recurrence.stock = kernel  # type: ignore[attr-defined]
    return recurrence


def gates(A_log: Array, a: Array, dt_bias: Array, b: Array) -> tuple[Array, Array]:
    """The decay and the writing strength, by mlx-lm's own formulas."""
    decay = sys.modules["mlx_lm.models.gated_delta"].compute_g(A_log, a, dt_bias)
    return decay, namespace("mlx").sigmoid(b)


def update_with_norms(inputs: rule.Inputs[Array], Dk: int, is_training: bool) -> tuple[Any, Any]:
    """The kernel normalises q and k itself, which saves four launches."""
    stock = None if is_training or Dk % 32 else _stock_kernel_with_norms
    options = rule.Options(scale=Dk**-0.5, qk_l2norm=True)
    return recording.run(rule.OP, inputs, options, stock)


def _stock_kernel_with_norms(inputs: rule.Inputs[Array]) -> Results:
    """mlx-lm's Metal kernel, for a call whose q and k are not normalised yet."""
    module = patch_targets.module("models.gated_delta")
    q, k, v, gamma, beta, state, _, _ = inputs
    q, k = module.normalize_qk(q, k, inv_scale=k.shape[3] ** -0.5, eps=1e-6)
    state = first_state(namespace("mlx"), state, inputs.results[1].shape)
    return module.gated_delta_kernel.stock(q, k, v, gamma, beta, state)


def find() -> patch_targets.Site:
    module = patch_targets.module("models.gated_delta")
    for name in _RECURRENCES:
        patch_targets.require_parameters(module, name, _recurrence(None))
        patch_targets.require_call(module, _ENTRY, name)
    for model in _MODELS:
        if getattr(patch_targets.module(f"models.{model}"), _ENTRY, None) is not getattr(
            module, _ENTRY
        ):
            raise patch_targets.Changed(f"{model} no longer uses {module.__name__}.{_ENTRY}")
    _require_same_rule(module.gated_delta_ops)
    summary = f"{' and '.join(_RECURRENCES)} run on mlxkernels.gated_delta_update"
    replacements = _recurrence(None), _recurrence(module.gated_delta_kernel)
    return patch_targets.Site(
        summary, [(module, *x) for x in zip(_RECURRENCES, replacements, strict=True)]
    )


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
