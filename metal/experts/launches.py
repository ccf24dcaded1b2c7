"""The launch plans of the router, and of the chosen experts' two kernels."""

import math
from collections.abc import Sequence

from mlxkernels.core.arrays import Spec
from mlxkernels.metal.launch import SIMD_WIDTH, Buffer, Field, Launch, Template, fields, passed
from mlxkernels.ops.experts import chosen, router

_ROWS = 4  # of a weight, that a simdgroup reads together
_PARTS = 4  # the simdgroups that share the rows of the down projections


def route(specs: router.Inputs[Spec], options: router.Options) -> Launch:
    B, T, E = specs.x.shape
    buffers = fields("x" if specs.bias is None else "x bias")
    buffers |= {"experts": E, "top_k": options.top_k, "scale": float(options.scale)}
    buffers |= {"groups": options.groups, "kept_groups": options.kept_groups}
    buffers |= {"normalises": bool(options.normalises), "last_wins": bool(options.last_wins)}
    template: Template = {
        "Slots": math.ceil(E / SIMD_WIDTH),
        "Scoring": router.SCORINGS.index(options.scoring),
        "HasBias": specs.bias is not None,
        "Score": options.dtype,
    }
    outputs = dict(zip(("indices", "weights"), router.results(specs, options), strict=True))
    aliases = {"bias": "x"} if specs.bias is None else {}
    return Launch("experts/router", buffers, outputs, template, (B * T, 1), aliases=aliases)


def _weights(
    specs: chosen.Inputs[Spec], projections: Sequence[str]
) -> tuple[dict[str, Buffer], dict[str, str]]:
    """The buffers of these projections, of which the first is always given.

    An array that is left out costs no buffer: its name stands for another of its type.
    """
    buffers, aliases, given = dict[str, Buffer](), dict[str, str](), projections[0]
    for name in chosen.Inputs._fields:
        projection, _, part = name.removeprefix("shared_").partition("_")
        if projection in projections and getattr(specs, name) is not None:
            buffers[name] = Field(name)
        elif projection in projections:
            aliases[name] = f"{given}_codes" if part == "codes" else f"{given}_scales"
    return buffers, aliases


def _template(specs: chosen.Inputs[Spec], options: chosen.Options) -> Template:
    _, bits, group = options.layout
    return {"Bits": bits, "Group": group, "HasBias": specs.up_bias is not None}


def up(specs: chosen.Inputs[Spec], options: chosen.Options) -> Launch:
    sizes, (B, T, _) = chosen.sizes_of(specs), specs.x.shape
    weights, aliases = _weights(specs, ["up", "gate"])
    buffers = fields("x indices") | weights | sizes._asdict()
    buffers |= {"limit": float(options.limit), "slope": float(options.slope)}
    template = _template(specs, options) | {"Function": chosen.FUNCTIONS.index(options.function)}
    count = sizes.top_k * sizes.hidden + sizes.shared
    outputs, grid = {"values": Spec((B, T, count), specs.x.dtype)}, (count // _ROWS, B * T)
    return Launch("experts/up", buffers, outputs, template, grid, aliases=aliases)


def down(specs: chosen.Inputs[Spec], options: chosen.Options) -> Launch:
    sizes, (B, T, D) = chosen.sizes_of(specs), specs.x.shape
    weights, aliases = _weights(specs, ["down"])
    buffers = passed("values") | fields("indices weights") | weights | sizes._asdict()
    buffers["has_logit"] = specs.shared_logit is not None
    if specs.shared_logit is None:
        aliases["shared_logit"] = "weights"
    else:
        buffers |= fields("shared_logit")
    template, grid = _template(specs, options), (D // _ROWS * _PARTS, B * T)
    return Launch(
        "experts/down", buffers, {"y": specs.x}, template, grid, group=_PARTS, aliases=aliases
    )
