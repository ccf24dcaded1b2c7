"""Softmax attention."""

import numpy as np

from mlxkernels.core.arrays import Array, ArrayT, namespace
from mlxkernels.core.checks import Checker, nan_unless_valid
from mlxkernels.core.tracing import is_traced
from mlxkernels.ops.attention.arguments import check_arrays, checked_options, sequence_ranges
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Inputs, Options
from mlxkernels.ops.attention.key_ranges import ClosedUp, batch_ranges
from mlxkernels.ops.explain import explainable, run
from mlxkernels.runtime.call import Call

_CHECK = Checker(OP.name)


def _packed(
    call: Call[Inputs[Array], Options], cu_seqlens_q: Array, cu_seqlens_k: Array
) -> Call[Inputs[Array], Options]:
    """The same call, in which each query sees only the keys of its own sequence."""
    q, k, v = call.inputs.q, call.inputs.k, call.inputs.v
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    kind = _CHECK.kind({"q": q, "k": k, "v": v}, offsets)
    sizes = check_arrays(_CHECK, q=(q, "B Tq H D"), k=(k, "B Tk Hk D"), v=(v, "B Tk Hk Dv"))
    queries = _CHECK.packed(kind, "cu_seqlens_q", cu_seqlens_q, sizes | {"T": sizes["Tq"]})
    keys = _CHECK.packed(kind, "cu_seqlens_k", cu_seqlens_k, sizes | {"T": sizes["Tk"]})
    if len(queries) != len(keys):
        found = f"cu_seqlens_q has {len(queries)} entries, and cu_seqlens_k {len(keys)}."
        raise _CHECK.value_error(found)
    if not is_traced(kind, [keys]):
        keys = np.asarray(keys)
    first, counts = keys[:-1], keys[1:] - keys[:-1]
    ranges, options = sequence_ranges(kind, call.options, sizes["Tq"], queries, first, counts)
    return call._replace(inputs=call.inputs._replace(ranges=ranges), options=options)


def _masked(call: Call[Inputs[Array], Options], mask: Array) -> Call[Inputs[Array], Options]:
    """The same call on the visible keys alone, so that no kernel needs to know of a mask."""
    q, k, v, ranges = call.inputs.q, call.inputs.k, call.inputs.v, call.inputs.ranges
    xp = namespace(_CHECK.kind({"q": q, "k": k, "v": v, "mask": mask}, {}))
    sizes = check_arrays(_CHECK, q=(q, "B Tq H D"), k=(k, "B Tk Hk D"), v=(v, "B Tk Hk Dv"))
    _CHECK.shape("mask", mask, sizes, "B Tk")
    _CHECK.dtype("mask", mask, ["bool"])
    options = call.options._replace(traced_ranges=True, ends_in_window=ranges is None)
    if ranges is None:
        ranges = xp.array(batch_ranges(options.window, sizes["Tq"], sizes["Tq"], sizes["Tk"]))
    closed = ClosedUp(xp, mask)
    inputs = Inputs(q, closed.tokens(k), closed.tokens(v), ranges=closed.positions(ranges))
    return call._replace(inputs=inputs, options=options)


@explainable
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    cu_seqlens_q: ArrayT | None = None,
    cu_seqlens_k: ArrayT | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    mask: ArrayT | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """softmax(scale * q @ k.T) @ v, without ever holding the score matrix.

    Takes MLX, JAX or NumPy arrays and returns the same kind. Query head `h` reads key head
    `h // (H // Hk)`. The last query is level with the last key, and one with no key gives zero.
    A NaN or an infinity reaches only the queries, and the gradients, that depend on it.

    Args:
        q: `[B, Tq, H, D]`, in float32, float16 or bfloat16.
        k: `[B, Tk, Hk, D]`.
        v: `[B, Tk, Hk, Dv]`.
        scale: `D ** -0.5` by default.
        causal: A query sees no key past its own position.
        window: How many keys it sees to the left and to the right of that. None or -1 is no limit.
        softcap: Maps a score to `softcap * tanh(score / softcap)`.
        cu_seqlens_q: `[sequences + 1]` integers that rise from 0 to Tq, with `B = 1`: packed
            sequences.
        cu_seqlens_k: The same for the keys. Give both or neither.
        num_splits: Into how many parts, up to 128, a kernel cuts the keys. Automatic by default.
        return_lse: Also return the log-sum-exp of the scores, `[B, H, Tq]` in float32.
        backend: "metal", "jax", "mlx", "metal-sim", or None to choose by the arrays.
        mask: `[B, Tk]` bool. False marks a key that is not there, whatever it holds. It keeps its
            position, so `causal`, `window` and the offsets count it.

    Returns:
        `[B, Tq, H, Dv]` in the dtype of `q`. It can be differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end cannot run this call.
    """
    needs_lse = _CHECK.flag("return_lse", return_lse)
    options = checked_options(_CHECK, scale, causal, window, softcap, num_splits, needs_lse)
    call: Call[Inputs[Array], Options] = Call(OP, Inputs(q, k, v), options, backend)
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        call = _packed(call, cu_seqlens_q, cu_seqlens_k)
    elif cu_seqlens_q is not None or cu_seqlens_k is not None:
        raise _CHECK.value_error("cu_seqlens_q and cu_seqlens_k go together, but one is None.")
    y, lse = run(call if mask is None else _masked(call, mask))
    if cu_seqlens_q is not None:
        kind = _CHECK.kind({"q": q}, {})
        for offsets, tokens in ((cu_seqlens_q, q), (cu_seqlens_k, k)):
            y, lse = nan_unless_valid(kind, offsets, tokens.shape[1], [y, lse])
    return (y, lse.swapaxes(1, 2)) if return_lse else y
