"""`mx.fast.gated_delta_update` and its backward pass, for the calls that they get right.

Up to 8 tokens it runs a sequential kernel, which is exact. Beyond that its kernels work in chunks.
They raise a decay to 1e-6 and may multiply operands of 11 bits, which only 16-bit results hide.
They also carry a NaN to the earlier tokens of its chunk, which a few operations around them mend.
"""

import functools
import io
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxkernels.core.arrays import Spec, dtype_in
from mlxkernels.core.kernel import MLX_OWN, AnyKernel, Kernel, Run, Trial
from mlxkernels.core.op import Results, Role
from mlxkernels.ops.common.sequence import first_state
from mlxkernels.ops.gated_delta.declaration import OP, Inputs, Options, Signature
from mlxkernels.ops.gated_delta.reference import inverse_norm

_MOST_SEQUENTIAL_TOKENS = 8
_TRIAL_TOKENS = 19  # a whole chunk of either kernel, and part of the next
_MOST_ELEMENTS = 2**31 - 1  # its kernels count offsets in an int


def _is_chunked(signature: Signature) -> bool:
    return signature.mean_length > _MOST_SEQUENTIAL_TOKENS


def _supports(signature: Signature) -> str | None:
    specs = signature.specs
    if specs.mask is not None or specs.offsets is not None or specs.per_key:
        return "MLX's kernels take no mask, no packed sequences and no per-key decay"
    if _is_chunked(signature) and specs.q.dtype == "float32":
        return "MLX's chunked kernels are not exact enough for float32"
    if max(x.size for x in (specs.q, *signature.results)) > _MOST_ELEMENTS:
        return f"MLX's kernels take arrays of up to {_MOST_ELEMENTS} elements"
    if signature.direction == "backward" and (reason := _refusal_of_gradients(signature)):
        return reason
    if not has_kernel(_trial(signature).specs, signature.direction):
        return "MLX has no kernel for these heads"
    return None


def _refusal_of_gradients(signature: Signature) -> str | None:
    if not _is_chunked(signature) or not mx.metal.is_nax_available():
        return "without nax, MLX's backward pass keeps a state for every token"
    if not signature.options.log_decay:
        return "MLX's gradient of a decay under 1e-6 is wrong, unless it is that of its logarithm"
    return None


@functools.lru_cache(maxsize=32)
def has_kernel(specs: Inputs[Spec], direction: str) -> bool:
    """Where it has none, MLX falls back to a loop of plain ops. Only the graph tells which."""
    arrays: list[Any] = [mx.zeros(x.shape, dtype_in(mx, x.dtype)) for x in specs if x is not None]
    results, primitive = mx.fast.gated_delta_update(*arrays), "GatedDeltaUpdate"
    if direction == "backward":
        _, results = mx.vjp(mx.fast.gated_delta_update, arrays, results)
        primitive += "VJP"
    graph = io.StringIO()
    mx.export_to_dot(graph, *results)
    return primitive in graph.getvalue()


def _trial(signature: Signature) -> Trial:
    """MLX has a kernel for each count of heads, so the trial has the call's own."""
    T = _TRIAL_TOKENS if _is_chunked(signature) else 3
    tokens = OP.given(signature.specs, Role.TOKENS)
    specs = {name: Spec((1, T, *x.shape[2:]), x.dtype) for name, x in tokens.items()}
    state = Spec((1, *signature.results[1].shape[1:]), "float32")
    tolerance = 0.0 if signature.specs.q.dtype == "float32" else 1e-2
    return Trial(Inputs(**specs, state=state), signature.options, tolerance)


def _update(inputs: Inputs[Any], options: Options) -> tuple[Any, ...]:
    q, k, v, gamma, beta, state, _, _ = inputs
    if options.qk_l2norm:
        q, k = (x * inverse_norm(mx, x.astype(mx.float32)) for x in (q, k))
    if options.scale != 1:
        q = q.astype(mx.float32) * options.scale
    q, k = q.astype(v.dtype), k.astype(v.dtype)
    gamma, beta = gamma.astype(mx.float32), beta.astype(mx.float32)
    gamma = mx.exp(gamma) if options.log_decay else gamma
    return tuple(mx.fast.gated_delta_update(q, k, v, gamma, beta, state))


def _update_in_chunks(inputs: Inputs[Any], options: Options) -> Results:
    """The kernel gets only finite numbers. What any other would have reached then becomes NaN."""
    _, k, v, gamma, beta, *_ = inputs
    # A log decay of minus infinity is a decay of zero.
    good_gamma = gamma < math.inf if options.log_decay else mx.abs(gamma) < math.inf
    good_k, good_v, good_beta = (mx.abs(x) < math.inf for x in (k, v, beta))
    finite = inputs._replace(
        k=mx.where(good_k, k, 0),
        v=mx.where(good_v, v, 0),
        gamma=mx.where(good_gamma, gamma, 0),
        beta=mx.where(good_beta, beta, 0),
    )
    y, last = _update(finite, options)
    good_keys = mx.repeat(mx.all(good_k, axis=3), v.shape[2] // k.shape[2], axis=2)
    good_so_far = mx.cummin(good_v & (good_keys & good_gamma & good_beta)[..., None], axis=1)
    return mx.where(good_so_far, y, math.nan), mx.where(
        good_so_far[:, -1, ..., None], last, math.nan
    )


def _bind(signature: Signature) -> Run[Inputs[Any]]:
    update: Callable[..., Results] = _update_in_chunks if _is_chunked(signature) else _update
    return lambda inputs, cotangents=(): update(inputs, signature.options)


def _bind_backward(signature: Signature) -> Run[Inputs[Any]]:
    shape = signature.results[1].shape

    def run(inputs: Inputs[Any], cotangents: Results = ()) -> Results:
        inputs = inputs._replace(state=first_state(mx, inputs.state, shape))
        function, primals = OP.flattened(_update, inputs, signature.options)
        return mx.vjp(function, primals, list(cotangents))[1]  # type: ignore[arg-type]

    return run


_row = functools.partial(
    Kernel,
    op=OP,
    variant=MLX_OWN,
    summary="mx.fast.gated_delta_update",
    supports=_supports,
    trial=_trial,
)
KERNELS: list[AnyKernel] = [_row(bind=_bind), _row(direction="backward", bind=_bind_backward)]
