"""A block of experts on our two ops. It builds nodes of the graph, and changes no module."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.op import AnyOp
from mlxkernels.lm.dense import products, standing_in
from mlxkernels.lm.experts.table import GATED, Form, Parts
from mlxkernels.lm.patching import mlx_lm_private
from mlxkernels.ops.experts import chosen, router
from mlxkernels.ops.linear.weights import MODES, Layout
from mlxkernels.runtime import plans
from mlxkernels.runtime.call import Call
from mlxkernels.runtime.plans import Plan

_ARRAY_FORMS = "ops", "xla"  # stock code is faster than these
_LAYOUTS: dict[Hashable, Layout] = {
    (mode, bits, group): Layout(mode, bits, group)
    for mode, bits in chosen.FAST_CODES
    for group in MODES[mode][1]
}
_NO_GATE = None, None, None, None


class Result(NamedTuple):
    y: Array
    plans: Sequence[Plan]  # the router's, and then any for the experts
    fused: Sequence[Any]  # the parts whose work those have taken over


def run(form: Form, parts: Parts, x: Array) -> Result | None:
    """None if no kernel takes the router. Experts that none takes run on their own modules."""
    gate, routing, experts, shared, shared_gate, latent = parts
    logits = _logits(gate, x)
    shared_logit = None if shared_gate is None else shared_gate(x)
    # A linear gate that is wider than x would widen stock's result.
    if logits.bias is None and logits.x.dtype != x.dtype:
        return None
    if shared_logit is not None and shared_logit.dtype != x.dtype:
        return None
    if (route := _plan(router.OP, logits, routing)) is None:
        return None
    choice, inner = route.untraced(logits), x if latent is None else latent[0](x)

    call = None
    if route.variant != "native":  # on a CPU, the experts' modules run on `linear`
        call = _call(form, experts, None if latent else shared, (inner, *choice), shared_logit)
    if call is None:
        y, used, fused = experts(inner, choice[0]), [route], []
        y = (y * choice[1][..., None]).sum(axis=-2).astype(y.dtype)
    else:
        plan, inputs = call
        y, used = plan.untraced(inputs)[0], [route, plan]
        fused = [experts] if inputs.shared_up_codes is None else [experts, shared]
    if latent is not None:
        y = latent[1](y)
    if shared is not None and len(fused) < 2:
        own = shared(x)
        y = y + (own if shared_logit is None else namespace("mlx").sigmoid(shared_logit) * own)
    return Result(y, used, fused)


def _logits(gate: Any, x: Array) -> router.Inputs[Array]:
    """A gate with a correction bias is no linear layer, though it has a weight like one."""
    if (bias := gate.get("e_score_correction_bias")) is None:
        return router.Inputs(gate(x))
    logits = products.head(gate, x) if standing_in.is_on else None
    return router.Inputs(x @ gate["weight"].T if logits is None else logits, bias)


def _plan(op: AnyOp, inputs: Any, options: Hashable) -> Plan | None:
    try:
        plan = plans.find(Call(op, inputs, options))
    except (TypeError, ValueError):
        return None  # stock either takes such settings, or has its own message for them
    return None if plan.variant in _ARRAY_FORMS else plan


def _call(
    form: Form, experts: Any, shared: Any, tokens: Sequence[Array], shared_logit: Array | None
) -> tuple[Plan, chosen.Inputs[Array]] | None:
    """The shared expert is left out if it has a bias, or a layout of its own."""
    layers = [experts[name] for name in form.projections]
    if (layout := _layout_of(layers)) is None:
        return None
    is_gated = form.function != chosen.RELU2
    arrays: list[Any] = [*tokens] if is_gated else [*tokens, *_NO_GATE]
    for layer in layers:
        arrays += layer["weight"], layer["scales"], layer.get("biases"), layer.get("bias")
    if shared is not None:
        layers = [shared[name] for name in (GATED if is_gated else GATED[1:])]
        if _layout_of(layers) is layout and not any(["bias" in layer for layer in layers]):
            arrays += () if is_gated else _NO_GATE[:3]
            for layer in layers:
                arrays += layer["weight"], layer["scales"], layer.get("biases")
            arrays.append(shared_logit)
    options = chosen.Options(layout, form.function)
    if form.function == chosen.CLAMPED:
        settings = vars(experts["activation"])
        limit, slope = settings[mlx_lm_private.LIMIT], settings[mlx_lm_private.ALPHA]
        options = options._replace(limit=limit, slope=slope)
    inputs = chosen.Inputs(*arrays)
    plan = _plan(chosen.OP, inputs, options)
    return None if plan is None else (plan, inputs)


def _layout_of(layers: Sequence[Any]) -> Layout | None:
    """The layout that all these layers have, if a kernel takes it."""
    found = {(x.mode, x.bits, x.group_size) if "scales" in x else None for x in layers}
    return _LAYOUTS.get(found.pop()) if len(found) == 1 else None
