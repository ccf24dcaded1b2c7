"""Mamba's selective scan."""

from collections.abc import Sequence

from mlxkernels import _arrays, _dispatch
from mlxkernels._arrays import Array, Namespace
from mlxkernels._call import Call
from mlxkernels._math.mamba import Inputs, Options
from mlxkernels._validate import ACTIVATIONS, COMPLEX, FLOATS, Checker
from mlxkernels.ops import _arguments

_CHECK = Checker("selective_scan")


def selective_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    initial_state: Array | None = None,
    mask: Array | None = None,
    *,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    cu_seqlens: Array | None = None,
    states_at: Sequence[int] | Array | None = None,
    backend: str | None = None,
) -> tuple[Array, ...]:
    """Run Mamba's selective scan over a sequence. For each token and channel:

        h = exp(dt * A) * h + dt * B * x
        y = (sum(C * h) + D * x) * silu(z)

    Takes MLX, JAX or NumPy arrays and returns the same kind. In shapes, `B` is the batch, `T` the
    tokens, `D` the channels and `N` the size of a channel's state.

    Args:
        x: `[B, T, D]`, in float32, float16 or bfloat16.
        dt: The time step, `[B, T, D]`.
        A: `[D, N]`. If it is complex, so is the state, `B` and `C` may be, and the sum becomes
            twice its real part.
        B: Constant `[D, N]`, variable `[B, T, N]`, or grouped `[B, T, G, N]`, where channel `d`
            reads group `d // (D // G)`.
        C: Any of the same three.
        initial_state: `[B, D, N]`. Zeros by default.
        mask: `[B, T]` bool. A false token leaves the state alone and gives zero, whatever it holds.
        D: The skip connection, `[D]`.
        z: The gate, `[B, T, D]`.
        dt_bias: `[D]`, added to `dt`.
        dt_softplus: Apply softplus to `dt`, after the bias.
        cu_seqlens: `[sequences + 1]` integers that rise from 0 to T, with `B = 1`: packed
            sequences, each with its own row of the state.
        states_at: Sorted token counts from 0 to T. The states after that many tokens become a
            third result, stacked on axis 1.
        backend: "metal", "jax", "mlx", "metal-sim", or None to choose by the arrays.

    Returns:
        `y`, like `x`, and the last state in float32 or complex64. All arithmetic is float32. Both
        can be differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end cannot run this call.
    """
    arrays = x, dt, A, B, C, initial_state, mask, D, z, dt_bias
    call = validate(*arrays, dt_softplus, cu_seqlens, states_at, backend)
    y, *states = _dispatch.run(call)
    if call.options.is_complex:
        states = [_from_parts(_arrays.namespace(call.kind), state) for state in states]
    return y, *states


def validate(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    initial_state: Array | None,
    mask: Array | None,
    D: Array | None,
    z: Array | None,
    dt_bias: Array | None,
    dt_softplus: object,
    cu_seqlens: Array | None,
    states_at: object,
    backend: object,
) -> Call:
    inputs = Inputs(x, dt, A, B, C, D, z, dt_bias, initial_state, mask, cu_seqlens)
    options = Options(_CHECK.flag("dt_softplus", dt_softplus))
    call = _arguments.call(
        _CHECK, "selective_scan", _signature, inputs, 5, options, states_at, backend
    )
    arrays = call.inputs._asdict()
    arrays |= {name: arrays[name][:, :, None] for name in "BC" if arrays[name].ndim == 3}
    if _arrays.dtype_name(A) in COMPLEX:
        # Back ends see only real arrays, so each library keeps its own rule for complex gradients.
        xp, options = _arrays.namespace(call.kind), options._replace(is_complex=True)
        for name in ("A", "B", "C", "state"):
            arrays[name] = None if arrays[name] is None else _to_parts(xp, arrays[name])
    return call._replace(inputs=Inputs(**arrays), options=options)


def _signature(specs: Inputs) -> dict[str, str]:
    check, sizes = _CHECK, dict[str, int]()
    check.shape("x", specs.x, sizes, "B T D")
    check.dtype("x", specs.x, ACTIVATIONS)
    check.shape("A", specs.A, sizes, "D N")
    check.not_empty("A", specs.A, 0, "one channel and one state")
    is_complex = check.dtype("A", specs.A, FLOATS + COMPLEX) in COMPLEX
    allowed = FLOATS + COMPLEX * is_complex
    casts = check.floats(specs, sizes, dt="B T D", z="B T D", D="D", dt_bias="D")
    for name, spec in (("B", specs.B), ("C", specs.C)):
        own = dict(sizes)  # B and C need not have the same number of groups
        check.shape(name, spec, own, "D N", "B T N", "B T G N")
        check.multiple("x has {} channels", own["D"], f"{name}'s {{}} groups", own.get("G", 1))
    for name in "ABC":
        if check.dtype(name, getattr(specs, name), allowed) == "float64":
            casts[name] = "float32"
    if check.carried(specs, sizes, "D N", allowed) not in (None, "float32", *COMPLEX):
        casts["state"] = "float32"
    return casts


def _to_parts(xp: Namespace, x: Array) -> Array:
    parts = (xp.real(x), xp.imag(x)) if _arrays.dtype_name(x) in COMPLEX else (x, xp.zeros_like(x))
    return xp.concatenate([part.astype(xp.float32) for part in parts], axis=-1)


def _from_parts(xp: Namespace, x: Array) -> Array:
    N = x.shape[-1] // 2
    return x[..., :N].astype(xp.complex64) + 1j * x[..., N:].astype(xp.complex64)
