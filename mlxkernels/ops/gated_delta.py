"""The gated delta rule."""

import numbers
from collections.abc import Sequence

from mlxkernels import _dispatch, _settings
from mlxkernels._arrays import Array
from mlxkernels._call import Call, Request
from mlxkernels._math.gated_delta import Inputs, Options
from mlxkernels._validate import ACTIVATIONS, Checker
from mlxkernels.ops import _arguments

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
    states_at: Sequence[int] | Array | None = None,
    backend: str | None = None,
) -> tuple[Array, ...]:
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
        cu_seqlens: `[sequences + 1]` integers that rise from 0 to T, with `B = 1`: packed
            sequences, each with its own row of the state.
        states_at: Sorted token counts from 0 to T. The states after that many tokens become a
            third result, stacked on axis 1.
        backend: "metal", "jax", "mlx", "metal-sim", or None to choose by the arrays.

    Returns:
        `y`, `[B, T, Hv, Dv]` in the dtype of q, k and v (float32 if theirs differ), and the last
        state in float32. All arithmetic is float32. Both can be differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end or Metal kernel cannot run this call.
    """
    arrays = q, k, v, gamma, beta, initial_state, mask
    call = validate(
        *arrays, log_decay, scale, qk_l2norm, chunk_size, cu_seqlens, states_at, backend
    )
    return _dispatch.run(call)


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
    states_at: object,
    backend: object,
) -> Call:
    inputs = Inputs(q, k, v, gamma, beta, initial_state, mask, cu_seqlens)
    options = Options(
        _CHECK.flag("log_decay", log_decay),
        _CHECK.number("scale", scale),
        _CHECK.flag("qk_l2norm", qk_l2norm),
    )
    variant = _variant_request(chunk_size)
    return _arguments.call(
        _CHECK, "gated_delta", _signature, inputs, 5, options, states_at, backend, variant
    )


def _signature(specs: Inputs) -> dict[str, str]:
    check, sizes = _CHECK, dict[str, int]()
    check.shape("q", specs.q, sizes, "B T Hk Dk")
    check.shape("k", specs.k, sizes, "B T Hk Dk")
    check.shape("v", specs.v, sizes, "B T Hv Dv")
    for name in "kv":
        check.not_empty(name, getattr(specs, name), 2, "one head and one channel")
    check.multiple("v has {} heads", sizes["Hv"], "k's {}", sizes["Hk"])
    casts = check.floats(specs, sizes, gamma="B T Hv|B T Hv Dk", beta="B T Hv")
    if len({check.dtype(name, getattr(specs, name), ACTIVATIONS) for name in "qkv"}) > 1:
        casts |= dict.fromkeys("qkv", "float32")
    if check.carried(specs, sizes, "Hv Dv Dk") not in (None, "float32"):
        casts["state"] = "float32"
    return casts


def _variant_request(chunk_size: object) -> Request | None:
    if chunk_size is None:
        setting = _settings.choice(_VARIANTS, "GATED_DELTA_CHUNK", "MLX_GATED_DELTA_CHUNK")
        return setting and Request(*setting, binding=False)
    if not isinstance(chunk_size, numbers.Integral) or str(chunk_size) not in _VARIANTS:
        raise _CHECK.value_error(f"chunk_size is {chunk_size!r}; expected None, 0, 1, 8 or 16.")
    return Request(_VARIANTS[str(chunk_size)], f"chunk_size={chunk_size}", binding=True)
