"""The gated delta rule."""

import functools
import numbers

from mlxkernels import _arrays, _dispatch, _settings
from mlxkernels._arrays import Array, Spec
from mlxkernels._call import Call, Request
from mlxkernels._math.gated_delta import Inputs, Options
from mlxkernels._validate import ACTIVATIONS, FLOATS, Checker

_CHECK = Checker("gated_delta_update")
_VARIANTS = {"0": "sequential", "1": "sequential", "8": "simdgroup", "16": "nax"}


def gated_delta_update(
    q: Array,
    k: Array,
    v: Array,
    gamma: Array,
    beta: Array,
    initial_state: Array | None = None,
    mask: Array | None = None,
    *,
    log_decay: bool = False,
    scale: float = 1.0,
    qk_l2norm: bool = False,
    chunk_size: int | None = None,
    cu_seqlens: Array | None = None,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Run the gated delta rule over a sequence. For each token and value head:

        S *= gamma
        S += outer(beta * (v - S @ k), k)
        y = scale * S @ q

    Takes MLX, JAX or NumPy arrays and returns the same kind. `B` is the batch, `T` the tokens,
    `Hk` and `Dk` the number and size of key heads, `Hv` and `Dv` those of value heads. Value
    head `h` reads key head `h // (Hv // Hk)`.

    Args:
        q: `[B, T, Hk, Dk]`, in float32, float16 or bfloat16.
        k: `[B, T, Hk, Dk]`.
        v: `[B, T, Hv, Dv]`.
        gamma: Decay in [0, 1]: `[B, T, Hv]`, or `[B, T, Hv, Dk]` for each key channel.
        beta: Update rate in [0, 2]: `[B, T, Hv]`.
        initial_state: `[B, Hv, Dv, Dk]`. Zeros by default.
        mask: `[B, T]` bool. A false token leaves the state alone and gives zero, whatever it holds.
        log_decay: `gamma` holds the logarithm of the decay.
        scale: Multiplies the output.
        qk_l2norm: First map q and k to `x / sqrt(sum(x**2) + 1e-6)`.
        chunk_size: The Metal kernel: 0 or 1 sequential, 8 simdgroup, 16 nax, None automatic.
        cu_seqlens: `[N + 1]` integers that rise from 0 to T, with `B = 1`: N packed sequences, each
            with its own row of the state.
        backend: "metal", "jax", "mlx", "metal-sim", or None to choose by the arrays.

    Returns:
        `y`, `[B, T, Hv, Dv]` in the dtype of q, k and v (float32 if theirs differ), and the last
        state in float32. All arithmetic is float32. Both can be differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end or Metal kernel cannot run this call.
    """
    arrays = q, k, v, gamma, beta, initial_state, mask
    call = validate(*arrays, log_decay, scale, qk_l2norm, chunk_size, cu_seqlens, backend)
    y, state = _dispatch.run(call)
    return y, state


def validate(
    q: Array,
    k: Array,
    v: Array,
    gamma: Array,
    beta: Array,
    initial_state: Array | None,
    mask: Array | None,
    log_decay: object,
    scale: object,
    qk_l2norm: object,
    chunk_size: object,
    cu_seqlens: Array | None,
    backend: object,
) -> Call:
    check = _CHECK
    kind = check.kind(
        {"q": q, "k": k, "v": v, "gamma": gamma, "beta": beta},
        {"initial_state": initial_state, "mask": mask, "cu_seqlens": cu_seqlens},
    )
    inputs = Inputs(q, k, v, gamma, beta, initial_state, mask, cu_seqlens)
    if widen := _check_arrays(*map(_arrays.spec_of, inputs)):
        xp = _arrays.namespace(kind)
        inputs = inputs._replace(
            **{f: _arrays.cast(xp, getattr(inputs, f), "float32") for f in widen}
        )
    if cu_seqlens is not None:
        inputs = inputs._replace(offsets=check.offsets(kind, cu_seqlens, q.shape[1]))
    return Call(
        op=check.op,
        module="gated_delta",
        kind=kind,
        inputs=inputs,
        options=Options(
            check.flag("log_decay", log_decay),
            check.number("scale", scale),
            check.flag("qk_l2norm", qk_l2norm),
        ),
        backend=_dispatch.backend_request(check, backend),
        variant=_variant_request(chunk_size),
    )


@functools.lru_cache(maxsize=256)  # decoding repeats one signature, where microseconds count
def _check_arrays(
    q: Spec,
    k: Spec,
    v: Spec,
    gamma: Spec,
    beta: Spec,
    state: Spec | None,
    mask: Spec | None,
    offsets: Spec | None,
) -> tuple[str, ...]:
    """Returns the inputs that must first become float32."""
    check, sizes = _CHECK, dict[str, int]()
    check.shape("q", q, sizes, "B T Hk Dk")
    check.shape("k", k, sizes, "B T Hk Dk")
    check.shape("v", v, sizes, "B T Hv Dv")
    for name, x in (("k", k), ("v", v)):
        if 0 in x.shape[2:]:
            raise check.value_error(
                f"{name} has shape {x.shape}; expected at least one head and one channel."
            )
    if sizes["Hv"] % sizes["Hk"]:
        raise check.value_error(
            f"v has {sizes['Hv']} heads, which is not a multiple of k's {sizes['Hk']}."
        )
    check.shape("gamma", gamma, sizes, "B T Hv", "B T Hv Dk")
    check.shape("beta", beta, sizes, "B T Hv")
    dtypes = {check.dtype(name, x, ACTIVATIONS) for name, x in (("q", q), ("k", k), ("v", v))}
    widen = ["q", "k", "v"] if len(dtypes) > 1 else []
    for name, x in (("gamma", gamma), ("beta", beta)):
        widen += [name] * (check.dtype(name, x, FLOATS) == "float64")
    if offsets is not None:
        check.packing(offsets, sizes)
    if state is not None:
        check.shape("initial_state", state, sizes, f"{'N' if offsets else 'B'} Hv Dv Dk")
        widen += ["state"] * (check.dtype("initial_state", state, FLOATS) != "float32")
    if mask is not None:
        check.shape("mask", mask, sizes, "B T")
        check.dtype("mask", mask, ("bool",))
    return tuple(widen)


def _variant_request(chunk_size: object) -> Request | None:
    if chunk_size is None:
        setting = _settings.choice(_VARIANTS, "GATED_DELTA_CHUNK", "MLX_GATED_DELTA_CHUNK")
        return setting and Request(*setting, binding=False)
    if not isinstance(chunk_size, numbers.Integral) or str(chunk_size) not in _VARIANTS:
        raise _CHECK.value_error(f"chunk_size is {chunk_size!r}; expected None, 0, 1, 8 or 16.")
    return Request(_VARIANTS[str(chunk_size)], f"chunk_size={chunk_size}", binding=True)
