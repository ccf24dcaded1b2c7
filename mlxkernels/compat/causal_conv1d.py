"""causal-conv1d's functions, on `[batch, dim, L]`."""

from typing import Any

from mlxkernels.compat.porting import Port, Slots, one_row
from mlxkernels.core.arrays import Array
from mlxkernels.ops.causal_conv1d.api import causal_conv1d


def causal_conv1d_fn(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    seq_idx: Array | None = None,
    initial_states: Array | None = None,
    return_final_states: bool = False,
    final_states_out: Array | None = None,
    activation: str | None = None,
) -> Any | tuple[Any, Any]:
    """The convolution, with states of `[batch, dim, W - 1]`. A negative `seq_idx` gives zero."""
    optional = {"bias": bias, "seq_idx": seq_idx, "initial_states": initial_states}
    port = Port("causal_conv1d_fn", {"x": x, "weight": weight}, **optional)
    port.refuse(final_states_out=final_states_out)
    port.shapes(x="batch dim L", weight="dim W", bias="dim")
    port.sizes["W-1"] = port.sizes["W"] - 1
    port.shapes(initial_states="batch dim W-1")
    if seq_idx is not None and (initial_states is not None or return_final_states):
        raise port.check.value_error("seq_idx excludes initial and final states.")
    tokens = rows = x.swapaxes(1, 2)
    mask = offsets = None
    if seq_idx is not None and x.size:
        offsets = port.offsets(port.sequence_starts())
        tokens, mask = one_row(rows), one_row(seq_idx >= 0)
    first = None if initial_states is None else initial_states.swapaxes(1, 2)
    y, state = causal_conv1d(
        tokens, weight, first, mask, bias=bias, activation=_named(activation), cu_seqlens=offsets
    )
    y = y.reshape(rows.shape).swapaxes(1, 2)
    return (y, state.swapaxes(1, 2)) if return_final_states else y


def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = None,
    cache_seqlens: Array | None = None,
    conv_state_indices: Array | None = None,
) -> tuple[Any, Any]:
    """Continues from `conv_state`, `[rows, dim, S]`, which is a ring if there are `cache_seqlens`.

    Returns the output, and the state that the original would have left in place.
    """
    required = {"x": x, "conv_state": conv_state, "weight": weight}
    optional = {"cache_seqlens": cache_seqlens, "conv_state_indices": conv_state_indices}
    port = Port("causal_conv1d_update", required, bias=bias, **optional)
    port.shapes(x="batch dim|batch dim L", conv_state="rows dim S", weight="dim W", bias="dim")
    xp, S, W, L = port.xp, port.sizes["S"], port.sizes["W"], port.sizes.get("L", 1)
    if max(W - 1, 1) > S:
        raise port.check.value_error(f"conv_state holds {S} inputs; expected {max(W - 1, 1)}.")
    slots = Slots(port, conv_state, "conv_state_indices")

    def turned(states: Array, shift: Array) -> Array:
        return xp.take_along_axis(states, (shift[:, None, None] + xp.arange(S)) % S, axis=2)

    past, tokens = slots.take(), x.reshape(*x.shape[:2], L)
    if cache_seqlens is not None:
        port.integers("cache_seqlens", "batch")
        oldest = (cache_seqlens % S).astype(xp.int32)
        past = turned(past, oldest)
    y, _ = causal_conv1d(
        *(tokens.swapaxes(1, 2), weight, past[..., S - W + 1 :].swapaxes(1, 2), slots.mask(L)),
        bias=bias,
        activation=_named(activation),
    )
    latest = xp.concatenate([past, tokens.astype(past.dtype)], axis=2)[..., L:]
    if cache_seqlens is not None:
        latest = turned(latest, S - (oldest + L) % S)
    return y.swapaxes(1, 2).reshape(x.shape), slots.put(latest)


def _named(activation: str | None) -> str | None:
    return "silu" if activation == "swish" else activation
