"""mamba-ssm's scans."""

import math
from typing import Any

import numpy as np

from mlxkernels.compat.porting import Port, Slots, one_row
from mlxkernels.core.arrays import Array, dtype_name
from mlxkernels.core.checks import COMPLEX
from mlxkernels.ops.selective_scan.api import selective_scan
from mlxkernels.ops.ssd.api import ssd


def selective_scan_fn(
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    delta_bias: Array | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any | tuple[Any, Any]:
    """The selective scan on `[batch, dim, L]`.

    `B` and `C` are each `[dim, N]`, `[batch, N, L]` or `[batch, G, N, L]`. With a complex `A`, a
    real one of the last two interleaves real and imaginary parts along `2 L`.
    """
    required = {"u": u, "delta": delta, "A": A, "B": B, "C": C}
    port = Port("selective_scan_fn", required, D=D, z=z, delta_bias=delta_bias)
    port.shapes(u="batch dim L", delta="batch dim L", z="batch dim L")
    port.shapes(A="dim N", D="dim", delta_bias="dim")
    port.sizes["2L"], xp = 2 * port.sizes["L"], port.xp

    def projection(name: str, x: Array) -> Array:
        interleaved = dtype_name(A) in COMPLEX and dtype_name(x) not in COMPLEX
        L = "2L" if interleaved else "L"
        port.shapes(**{name: f"dim N|batch N {L}|batch G{name} N {L}"})
        if x.ndim == 2:
            return x
        if interleaved:
            x = x.astype(xp.float32)
            x = x[..., ::2].astype(xp.complex64) + 1j * x[..., 1::2].astype(xp.complex64)
        return xp.moveaxis(x, -1, 1)

    y, state = selective_scan(
        *(u.swapaxes(1, 2), delta.swapaxes(1, 2), A, projection("B", B), projection("C", C)),
        D=D,
        z=None if z is None else z.swapaxes(1, 2),
        dt_bias=delta_bias,
        dt_softplus=delta_softplus,
    )
    return (y.swapaxes(1, 2), state) if return_last_state else y.swapaxes(1, 2)


def selective_state_update(
    state: Array,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Array | None = None,
) -> tuple[Any, Any]:
    """One token on a state of `[rows, dim, N]` or `[rows, H, dim, N]`.

    Returns the output, and the state that the original would have left in place.
    """
    required = {"state": state, "x": x, "dt": dt, "A": A, "B": B, "C": C}
    optional = {"D": D, "z": z, "dt_bias": dt_bias, "state_batch_indices": state_batch_indices}
    port = Port("selective_state_update", required, **optional)
    dim = "H dim" if state.ndim == 4 else "dim"
    port.shapes(state=f"rows {dim} N", x=f"batch {dim}", dt=f"batch {dim}", z=f"batch {dim}")
    port.shapes(A=f"{dim} N", D=dim, dt_bias=dim, B="batch N|batch G N", C="batch N|batch G N")
    port.check.multiple(
        "x has {} heads", port.sizes.get("H", 1), "{} groups", port.sizes.get("G", 1)
    )
    slots = Slots(port, state, "state_batch_indices")
    rows, channels, N = len(x), math.prod(x.shape[1:]), A.shape[-1]
    y, new_state = selective_scan(
        *(x.reshape(rows, 1, channels), dt.reshape(rows, 1, channels)),
        *(A.reshape(channels, N), B[:, None], C[:, None]),
        *(slots.take().reshape(rows, channels, N), slots.mask(1)),
        D=None if D is None else D.reshape(channels),
        z=None if z is None else z.reshape(rows, 1, channels),
        dt_bias=None if dt_bias is None else dt_bias.reshape(channels),
        dt_softplus=dt_softplus,
    )
    return y.reshape(x.shape), slots.put(new_state)


def mamba_chunk_scan_combined(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    chunk_size: int,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    initial_states: Array | None = None,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: object = None,
) -> Any | tuple[Any, ...]:
    """SSD. Returns the output, and then the final and the varlen states if they are asked for.

    With `seq_idx`, a row's initial state belongs to its first sequence and its final state to its
    last. `chunk_size` and `state_dtype` steer only how the original computes.
    """
    optional = {"z": z, "initial_states": initial_states, "seq_idx": seq_idx}
    required = {"x": x, "dt": dt, "A": A, "B": B, "C": C}
    port = Port("mamba_chunk_scan_combined", required, **optional, cu_seqlens=cu_seqlens)
    port.shapes(x="batch L H P", z="batch L H P", dt="batch L H", B="batch L G N", C="batch L G N")
    port.shapes(initial_states="batch H P N")
    port.check.count("chunk_size", chunk_size, least=1)
    if return_varlen_states and (seq_idx is None or cu_seqlens is None or len(x) != 1):
        raise port.check.value_error("return_varlen_states needs seq_idx, cu_seqlens and one row.")
    tokens: list[Any] = [x, dt, B, C, z]
    offsets: Any = None
    first, xp = initial_states, port.xp
    if seq_idx is not None and x.size:
        starts = port.sequence_starts()
        tokens, offsets = list(map(one_row, tokens)), port.offsets(starts)
        rows, columns = np.nonzero(starts)
        if first is not None:
            opens_row = xp.array(columns == 0).reshape(-1, 1, 1, 1)
            first = xp.where(opens_row, first[xp.array(rows)], 0)
        if return_varlen_states and not np.array_equal(port.readable("cu_seqlens", "n"), offsets):
            raise port.check.value_error("cu_seqlens and seq_idx mark different sequences.")
    y, states = ssd(
        *(tokens[0], tokens[1], A, tokens[2], tokens[3]),
        initial_state=first,
        D=D,
        z=tokens[4],
        dt_bias=dt_bias,
        dt_softplus=dt_softplus,
        dt_limit=dt_limit,
        cu_seqlens=offsets,
    )
    final = states if offsets is None else states[xp.array(starts.sum(axis=1).cumsum() - 1)]
    wanted = [final] if return_final_states else []
    wanted += [states] if return_varlen_states else []
    return (y.reshape(x.shape), *wanted) if wanted else y.reshape(x.shape)
