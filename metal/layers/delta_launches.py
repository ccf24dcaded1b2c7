"""The launch plans of the gated delta layer."""

from collections.abc import Sequence

from mlxkernels.core.arrays import Spec, float32
from mlxkernels.metal.launch import Buffer, Launch, Template, fields, optional
from mlxkernels.metal.layers import launches
from mlxkernels.metal.layers.launches import RUN, Columns
from mlxkernels.ops.layers.delta_inputs import Apart, Inputs, Options, results, sizes_of

_JOINED, _APART, _INTERLEAVED = range(3)  # as in delta.h


def _windows(specs: Inputs[Spec], options: Options) -> dict[str, Spec]:
    names = ["q_window", "k_window", "v_window"] if isinstance(specs, Apart) else ["window"]
    return dict(zip(names, results(specs, options)[1:-1], strict=True))


def _buffers(specs: Inputs[Spec], options: Options) -> dict[str, Buffer]:
    """All that both kernels read."""
    x, windows = specs.projections[0], _windows(specs, options)
    apart = "q k v q_weight k_weight v_weight"
    buffers = fields(apart if isinstance(specs, Apart) else "x weight")
    buffers |= fields("b A_log dt_bias" if options.interleaved else "a b A_log dt_bias")
    buffers |= optional(specs, **dict.fromkeys(windows, x.dtype))
    buffers |= launches.located(x, specs.mask, specs.convolutions[0].window, specs.state)
    return buffers | {
        "beta_scale": float(options.beta_scale),
        "lower_bound": float(options.lower_bound or 0),
    }


def _aliases(specs: Inputs[Spec], options: Options, outputs: Sequence[str]) -> dict[str, str]:
    """The kernels are written for q, k and v apart. `outputs` prefix the windows that they give."""
    aliases = {"a": "b", "z": "x"} if options.interleaved else {}
    if isinstance(specs, Apart):
        return aliases
    for stream in "qkv":
        aliases |= {stream: "x", f"{stream}_weight": "weight", f"{stream}_window": "window"}
        aliases |= {f"{output}_{stream}_window": f"{output}_window" for output in outputs}
    return aliases


def _template(specs: Inputs[Spec], options: Options) -> Template:
    Hk, Hv, Dk, Dv, per_key = sizes_of(specs, options)
    joined = _INTERLEAVED if options.interleaved else _JOINED
    return {
        "Form": _APART if isinstance(specs, Apart) else joined,
        "Hk": Hk,
        "Hv": Hv,
        "Dk": Dk,
        "Dv": Dv,
        "K": specs.convolutions[0].weight.shape[1],
        "PerKey": per_key,
        "Bounded": options.lower_bound is not None,
    }


def step(specs: Inputs[Spec], options: Options, most_groups: int) -> Launch:
    (y, *_, state), (_, Hv, Dk, Dv, _) = results(specs, options), sizes_of(specs, options)
    lanes = launches.lanes_for(Dk)
    groups = launches.groups_for(Dv, lanes, most_groups)
    buffers = _buffers(specs, options) | optional(specs, state="float32")
    buffers |= fields("norm_weight" if options.interleaved else "z norm_weight")
    windows = {f"new_{name}": spec for name, spec in _windows(specs, options).items()}
    own: Template = {"Tokens": launches.step_tokens(y), "Lanes": lanes, "Groups": groups}
    return Launch(
        "layers/delta_step",
        buffers | {"eps": float(options.eps)},
        {"y": y, **windows, "new_state": state},
        _template(specs, options) | own | {"SiluGate": options.silu_gate},
        (groups, y.shape[0] * Hv),
        group=groups,
        aliases=_aliases(specs, options, ["new"]),
    )


def before_recurrence(specs: Inputs[Spec], options: Options, stops: Sequence[int]) -> Launch:
    x, (Hk, Hv, Dk, Dv, per_key) = specs.projections[0], sizes_of(specs, options)
    B, T, _ = x.shape
    keys, values = Spec((B, T, Hk, Dk), x.dtype), Spec((B, T, Hv, Dv), x.dtype)
    outputs = {"queries": keys, "keys": keys, "values": values}
    outputs["log_decay"] = float32(B, T, Hv, Dk) if per_key else float32(B, T, Hv)
    outputs["beta"] = float32(B, T, Hv)
    threads = (2 * Hk * Dk + Hv * Dv) // RUN + (Hv * Dk // RUN if per_key else Hv) + Hv
    return Launch(
        "layers/delta_inputs",
        _buffers(specs, options) | launches.stopping(stops),
        outputs | launches.carried(_windows(specs, options), stops),
        _template(specs, options),
        launches.span_grid(x, threads, stops),
        aliases=_aliases(specs, options, ["new", "earlier"]),
    )


def after_recurrence(specs: Inputs[Spec], options: Options) -> Launch:
    y, (Hk, Hv, Dk, Dv, _) = results(specs, options)[0], sizes_of(specs, options)
    gate = "z", Columns(Hv * Dv, 0, Hv * Dv, 0)
    if options.interleaved:
        values = Hv // Hk * Dv  # of a key head
        head = 2 * Dk + 2 * values
        gate = "x", Columns(Hk * head, head - values, values, head)
    norm = specs.norm_weight, Dv, float(options.eps)
    return launches.gated_norm(
        y, specs.mask, gate, *norm, gate_last=True, silu_gate=options.silu_gate
    )
