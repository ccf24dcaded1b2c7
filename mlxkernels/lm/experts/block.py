"""A block of experts on our two ops. It builds nodes of the graph, and changes no module."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.op import AnyOp
from mlxkernels.lm.dense import products, standing_in
from mlxkernels.lm.experts.table import GATED, Form, Parts
from mlxkernels.ops.experts import chosen, router
from mlxkernels.ops.linear.weights import Layout
from mlxkernels.runtime import plans
from mlxkernels.runtime.call import Call
from mlxkernels.runtime.plans import Plan

_ARRAY_FORMS = "ops", "xla"  # stock code is faster than these
_ARRAYS = "weight", "scales", "biases", "bias"  # of a layer, in the order of the op's inputs


class Planned(NamedTuple):
    """How to run one block on inputs of one shape. It holds none of the block's arrays."""

    route: Plan
    experts: Plan | None = None  # without it, the experts' own modules run
    # Takes the block's members and then None, and gives the weights among the experts' inputs.
    pick: Callable[[Sequence[Any]], Sequence[Any]] = tuple
    has_shared: bool = False  # those include the shared expert's

    @property
    def plans(self) -> list[Plan]:
        return [self.route] if self.experts is None else [self.route, self.experts]

    def run(self, parts: Parts, members: Sequence[Any], x: Array) -> Array:
        gate, _, experts, shared, shared_gate, latent, _ = parts
        indices, weights = self.route.untraced(_logits(gate, x))
        shared_logit = None if shared_gate is None else shared_gate(x)
        inner = x if latent is None else latent[0](x)
        if self.experts is None:
            y = experts(inner, indices)
            y = (y * weights[..., None]).sum(axis=-2).astype(y.dtype)
        else:
            inputs = inner, indices, weights, *self.pick([*members, None]), shared_logit
            (y,) = self.experts.untraced(chosen.Inputs._make(inputs))
        if latent is not None:
            y = latent[1](y)
        if shared is not None and not self.has_shared:
            own = shared(x)
            y = y + (own if shared_logit is None else namespace("mlx").sigmoid(shared_logit) * own)
        result: Array = y
        return result


def _logits(gate: Any, x: Array) -> router.Inputs[Array]:
    """A gate with a correction bias is no linear layer, though it has a weight like one."""
    if (bias := gate.get("e_score_correction_bias")) is None:
        return router.Inputs(gate(x))
    logits = products.head(gate, x) if standing_in.is_on else None
    return router.Inputs(x @ gate["weight"].T if logits is None else logits, bias)


def plan(form: Form, parts: Parts, members: Sequence[Any], x: Array) -> Planned | None:
    """None if no kernel takes the router."""
    mx, logits = namespace("mlx"), _logits(parts.gate, x)
    shared_logit = None if parts.shared_gate is None else parts.shared_gate(x)
    # A linear gate that is wider than x would widen stock's result.
    if logits.bias is None and logits.x.dtype != x.dtype:
        return None
    if shared_logit is not None and shared_logit.dtype != x.dtype:
        return None
    if (route := _find(router.OP, logits, parts.routing)) is None:
        return None
    layers = [parts.experts[name] for name in form.projections]
    if (layout := _layout_of(layers)) is None:
        return Planned(route)

    shared = _fitting_shared(parts, len(layers), layout)
    arrays = _arrays_of(layers, _ARRAYS) + _arrays_of(shared, _ARRAYS[:3])
    inner = x if parts.latent is None else parts.latent[0](x)
    choice = [mx.zeros(shape, getattr(mx, dtype)) for shape, dtype in route.signature.results]
    inputs = chosen.OP.record(inner, *choice, *arrays, shared_logit if shared else None)
    eight_bits = route.variant == "native" and not parts.experts.training
    options = chosen.Options(layout, form.function, *parts.clamp, eight_bits)
    experts = _find(chosen.OP, inputs, options)
    places = {id(member): place for place, member in enumerate([*members, None])}
    pick = operator.itemgetter(*[places[id(array)] for array in arrays])
    return Planned(route, experts, pick, experts is not None and bool(shared))


def _find(op: AnyOp, inputs: Any, options: Hashable) -> Plan | None:
    try:
        found = plans.find(Call(op, inputs, options))
    except (TypeError, ValueError):
        return None  # stock either takes such settings, or has its own message for them
    return None if found.variant in _ARRAY_FORMS else found


def _layout_of(layers: Sequence[Any]) -> Layout | None:
    """The layout that all these layers have, if a kernel takes it."""
    if any("scales" not in x for x in layers):
        return None
    layout, *others = {products.quantized(x.mode, x.bits, x.group_size).layout for x in layers}
    return layout if layout and not others and layout[:2] in chosen.FAST_CODES else None


def _fitting_shared(parts: Parts, count: int, layout: Layout) -> list[Any]:
    """The shared expert's layers, unless it has a bias, or a layout or a width of its own."""
    if parts.shared is None or parts.latent is not None:
        return []
    layers = [parts.shared[name] for name in GATED[-count:]]
    return layers if _layout_of(layers) == layout and all("bias" not in x for x in layers) else []


def _arrays_of(layers: list[Any], names: Sequence[str]) -> list[Any]:
    """Those of a gate, an up and a down projection. The first ones may be missing."""
    missing: list[Any] = [{}] * (len(GATED) - len(layers))
    return [layer.get(name) for layer in missing + layers for name in names]
