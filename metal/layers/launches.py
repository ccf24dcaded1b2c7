"""What the launch plans of all layers share: flags, stops, the lanes of a row, and the norm."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlxkernels.core.arrays import Spec
from mlxkernels.metal.launch import NUMBERS, Buffer, Field, Launch, Template, padded, passed

STEP_TOKENS = 8  # the most that a fused step takes
MOST_GROUPS = 16  # 512 threads, which an Apple GPU allows for up to 104 registers each
RUN = 4  # neighbouring channels, which a thread loads at once

_SPAN = 32  # kSpanTokens in spans.h
_MOST_RUNS = 8  # that a thread of the norm holds
MOST_NORM_SIZE = MOST_GROUPS * 32 * _MOST_RUNS * RUN


class Columns(NamedTuple):
    """As in common.h."""

    width: int
    start: int
    size: int
    stride: int


def located(
    tokens: Spec, mask: Spec | None, window: Spec | None = None, state: Spec | None = None
) -> dict[str, Buffer]:
    """What common.h needs to find a row."""
    flags = sum(1 << bit for bit, x in enumerate((window, state, mask)) if x is not None)
    buffer = Field("mask") if mask else padded(dtype="bool")
    return {"mask": buffer, "T": tokens.shape[1], "flags": flags}


def lanes_for(size: int) -> int:
    """How many lanes share a row of this size, which is a multiple of four."""
    return next(lanes for lanes in (8, 4, 2, 1) if size % (RUN * lanes) == 0)


def groups_for(rows: int, lanes: int, most: int = MOST_GROUPS) -> int:
    """The most simdgroups that divide so many rows evenly, or 0 if none do."""
    counts = range(most, 0, -1)
    return next((count for count in counts if rows * lanes % (32 * count) == 0), 0)


def step_tokens(tokens: Spec) -> int:
    """A step is compiled once for decoding, and once for any other number of tokens."""
    return 1 if tokens.shape[1] == 1 else STEP_TOKENS


def stopping(stops: Sequence[int]) -> dict[str, Buffer]:
    return {"stops": padded(stops), "stop_count": len(stops)}


def carried(states: Mapping[str, Spec], stops: Sequence[int]) -> dict[str, Spec]:
    """The outputs for each new state, and then for its values at the stops, even without any."""
    outputs = {f"new_{name}": spec for name, spec in states.items()}
    for name, (shape, dtype) in states.items():
        stacked = (shape[0], len(stops), *shape[1:]) if stops else (1,)
        outputs[f"earlier_{name}"] = Spec(stacked, dtype)
    return outputs


def span_grid(tokens: Spec, threads: int, stops: Sequence[int]) -> tuple[int, int]:
    """The grid of spans.h."""
    B, T, _ = tokens.shape
    return -(-threads // 32), B * (-(-T // _SPAN) + len(stops) + 1)


def gated_norm(
    y: Spec,
    mask: Spec | None,
    gate: tuple[str, Columns],
    weight: Spec | None,
    size: int,
    eps: float,
    *,
    gate_last: bool,
    silu_gate: bool = True,
) -> Launch:
    """`gate` names the input that holds it. Without a weight there is no norm."""
    (B, T, width), (name, columns) = y.shape, gate
    groups = min(-(-size // (32 * RUN)), MOST_GROUPS)
    buffers = passed("x") | located(y, mask)
    buffers |= {"z": Field(name), "eps": eps}
    buffers["norm_weight"] = Field("norm_weight") if weight else padded(dtype="float32")
    template: Template = {
        "Width": width,
        "Size": size,
        "Groups": groups,
        "Normed": weight is not None,
        "SharedWeight": weight is not None and weight.size == size,
        "GateLast": gate_last,
        "SiluGate": silu_gate,
        **{f"Gate{field.title()}": value for field, value in columns._asdict().items()},
    }
    grid = groups, B * T * width // size
    return Launch("layers/gated_norm", buffers, {"y": y}, template, grid, group=groups)


def without_stops(launch: Launch) -> Launch:
    """The same launch for a call with no stops. Each buffer that it saves would cost host time."""
    buffers = {name: x for name, x in launch.buffers.items() if name != "stops"}
    outputs, aliases = dict(launch.outputs), {**launch.aliases, "stops": NUMBERS}
    for name in [name for name in outputs if name.startswith("earlier_")]:
        del outputs[name]
        aliases[name] = name.replace("earlier_", "new_")
    return launch._replace(buffers=buffers, outputs=outputs, aliases=aliases)
