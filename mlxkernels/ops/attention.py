"""Softmax attention."""

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.formats import Store
from mlxkernels._math.ranges import Window
from mlxkernels._validate import Checker
from mlxkernels.ops._attending import Settings, batch_ranges, check_arrays, run, sequence_ranges

_CHECK = Checker("attention")


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """softmax(scale * q @ k.T) @ v, without ever holding the score matrix.

    Takes MLX, JAX or NumPy arrays and returns the same kind. Query head `h` reads key head
    `h // (H // Hk)`. The last query is level with the last key, and one with no key gives zero.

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

    Returns:
        `[B, Tq, H, Dv]` in the dtype of `q`. It can be differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end cannot run this call.
    """
    packing = cu_seqlens_q, cu_seqlens_k
    call = validate(
        q, k, v, scale, causal, window, softcap, *packing, num_splits, return_lse, backend
    )
    return run(call, return_lse)


def validate(
    q: Array,
    k: Array,
    v: Array,
    scale: object,
    causal: object,
    window: object,
    softcap: object,
    cu_seqlens_q: Array | None,
    cu_seqlens_k: Array | None,
    num_splits: object,
    return_lse: object,
    backend: object,
) -> Call:
    check, packing = _CHECK, {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    kind = check.kind({"q": q, "k": k, "v": v}, packing)
    sizes = check_arrays(check, q=(q, "B Tq H D"), k=(k, "B Tk Hk D"), v=(v, "B Tk Hk Dv"))
    settings = Settings.checked(check, sizes["D"], scale, causal, window, softcap, num_splits)
    B, Tq, Tk = sizes["B"], sizes["Tq"], sizes["Tk"]
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise check.value_error("cu_seqlens_q and cu_seqlens_k go together, but one is None.")
    if cu_seqlens_q is None:
        ranges = batch_ranges(kind, settings.window, Tq, [Tq] * B, [Tk] * B)
    else:
        queries, keys = (
            check.packed(kind, name, packing[name], sizes | {"T": T})
            for name, T in zip(packing, (Tq, Tk), strict=True)
        )
        if len(queries) != len(keys):
            raise check.value_error(
                f"cu_seqlens_q has {len(queries)} entries, and cu_seqlens_k {len(keys)}."
            )
        ranges = sequence_ranges(
            kind, settings.window, Tq, queries, keys[:-1], keys[1:] - keys[:-1]
        )

    masks = {Window(None, None): "full"} | ({Window(None, 0): "causal"} if Tq <= Tk else {})
    extras = check.flag("return_lse", return_lse), cu_seqlens_q is not None, softcap, num_splits
    if not any(extras) and q.dtype == k.dtype == v.dtype:
        settings = settings._replace(
            options=settings.options._replace(dense_mask=masks.get(settings.window))
        )
    return settings.call(check, kind, q, Store(k), Store(v), ranges, backend=backend)
