"""The launch plans of the Mamba-2 layer, and of Mamba's two halves."""

from collections.abc import Sequence

from mlxkernels.core.arrays import Spec, float32
from mlxkernels.metal.launch import Buffer, Field, Launch, Template, fields, optional
from mlxkernels.metal.layers import launches
from mlxkernels.metal.layers.launches import RUN, Columns
from mlxkernels.ops.layers import mamba2, mamba_convolution, mamba_scan
from mlxkernels.ops.layers.common import Convolution


def _convolving(specs: object, dtype: str) -> dict[str, Buffer]:
    return fields("weight") | optional(specs, bias="float32", window=dtype)


def _taps(conv: Convolution[Spec]) -> Template:
    return {"K": conv.weight.shape[1], "Biased": conv.bias is not None}


def _mamba2_buffers(specs: mamba2.Inputs[Spec]) -> dict[str, Buffer]:
    buffers = fields("projected A_log") | _convolving(specs, specs.projected.dtype)
    return buffers | launches.located(specs.projected, specs.mask, specs.window, specs.state)


def mamba2_step(specs: mamba2.Inputs[Spec], options: mamba2.Options) -> Launch:
    (y, window, state), sizes = mamba2.results(specs, options), mamba2.sizes_of(specs, options)
    lanes = launches.lanes_for(sizes.N)
    groups = launches.groups_for(sizes.P, lanes)
    buffers = _mamba2_buffers(specs) | fields("D dt_bias") | optional(specs, state="float32")
    own: Template = {"Tokens": launches.step_tokens(y), "Lanes": lanes, "Groups": groups}
    return Launch(
        "layers/mamba2_step",
        buffers | {"dt_min": float(options.dt_min), "dt_max": float(options.dt_max)},
        {"y": y, "new_window": window, "new_state": state},
        sizes._asdict() | _taps(specs.convolution) | own,
        (groups, y.shape[0] * y.shape[2] * lanes // (32 * groups)),
        group=groups,
    )


def before_ssd(specs: mamba2.Inputs[Spec], options: mamba2.Options, stops: Sequence[int]) -> Launch:
    (B, T, _), dtype = specs.projected
    H, P, G, N = sizes = mamba2.sizes_of(specs, options)
    shapes = {"x": (B, T, H, P), "dt": (B, T, H), "B": (B, T, G, N), "C": (B, T, G, N)}
    outputs = {name: Spec(shape, dtype) for name, shape in shapes.items()} | {"A": float32(H)}
    return Launch(
        "layers/mamba2_inputs",
        _mamba2_buffers(specs) | launches.stopping(stops),
        outputs | launches.carried({"window": mamba2.results(specs, options)[1]}, stops),
        sizes._asdict() | _taps(specs.convolution),
        launches.span_grid(specs.projected, specs.weight.shape[0] // RUN + H, stops),
    )


def norm_size(specs: mamba2.Inputs[Spec], options: mamba2.Options) -> int:
    """Without a norm, the channels may be divided in any way."""
    H, P, _, _ = mamba2.sizes_of(specs, options)
    return P if specs.norm_weight is None else H * P // options.norm_groups


def after_ssd(specs: mamba2.Inputs[Spec], options: mamba2.Options) -> Launch:
    y, width = mamba2.results(specs, options)[0], specs.projected.shape[2]
    gate = "projected", Columns(width, 0, width, 0)
    norm = specs.norm_weight, norm_size(specs, options), float(options.eps)
    return launches.gated_norm(y, specs.mask, gate, *norm, gate_last=options.gate_last)


def convolution(
    specs: mamba_convolution.Inputs[Spec], options: mamba_convolution.Options, stops: Sequence[int]
) -> Launch:
    (y, window), channels = mamba_convolution.results(specs, options), specs.weight.shape[0]
    block = channels // (options.heads or 1)
    buffers = fields("xz") | _convolving(specs, y.dtype) | launches.stopping(stops)
    layout: Template = {
        "Channels": channels,
        "Block": block,
        "Start": block if options.heads else 0,
    }
    return Launch(
        "layers/mamba_convolution",
        buffers | launches.located(y, specs.mask, specs.window),
        {"y": y} | launches.carried({"window": window}, stops),
        layout | _taps(specs.convolution),
        launches.span_grid(y, channels // RUN, stops),
    )


def scan(
    specs: mamba_scan.Inputs[Spec], options: mamba_scan.Options, stops: Sequence[int]
) -> Launch:
    (y, state), (B, _, channels) = mamba_scan.results(specs, options), specs.x.shape
    block, lanes = channels // (options.heads or 1), launches.lanes_for(options.N)
    buffers = fields("x xz dt projected A_log D") | launches.stopping(stops)
    # An input that was left out is never read, so it only has to name some buffer.
    others = "dt_bias", "B_weight", "C_weight"
    aliases = {name: "D" for name in others if getattr(specs, name) is None}
    given = {name: Field(name) for name in others if name not in aliases}
    buffers |= optional(specs, state="float32") | launches.located(y, specs.mask, None, specs.state)
    limits = {"dt_min": float(options.dt_min), "dt_max": float(options.dt_max)}
    template: Template = {
        "Channels": channels,
        "N": options.N,
        "Lanes": lanes,
        "Block": block,
        "ByHead": options.heads > 0,
        "HeadSize": block if options.heads else 1,
        "GateStart": 0 if options.heads else block,
        "Width": specs.projected.shape[2],
        "FirstOfB": mamba_scan.first_of_B(specs, options),
        "Biased": specs.dt_bias is not None,
        "Normed": options.eps is not None,
        "Weighted": specs.B_weight is not None,
    }
    return Launch(
        "layers/mamba_scan",
        buffers | given | limits | {"eps": float(options.eps or 0)},
        {"y": y} | launches.carried({"state": state}, stops),
        template,
        (-(-channels * lanes // 32), B),
        aliases=aliases,
    )
