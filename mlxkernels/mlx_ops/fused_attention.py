"""MLX's own fused attention, for the calls in which it computes the same as ours."""

import mlx.core as mx

from mlxkernels.algorithms.attention import OP
from mlxkernels.algorithms.attention_inputs import Inputs, Signature, scale_of
from mlxkernels.algorithms.key_ranges import Window
from mlxkernels.core import hardware
from mlxkernels.core.arrays import Array, Spec, dtype_in
from mlxkernels.core.kernel import Kernel, Run
from mlxkernels.core.op import Results

_MASKS = {Window(None, None): None, Window(None, 0): "causal"}


def _supports(signature: Signature) -> str | None:
    specs, options = signature.specs, signature.options
    if hardware.mlx_platform() == "cpu":
        return "MLX has no fused attention on a CPU"
    is_dense = specs.table is None and specs.ranges is None and not options.heads_first
    has_extras = options.needs_lse or options.softcap or options.splits or specs.seen is not None
    if not is_dense or has_extras or options.window not in _MASKS:
        return "MLX's fused attention lacks an option of this call"
    if _MASKS[options.window] and specs.q.shape[1] > specs.k.shape[1]:
        return "MLX's fused attention takes no query that sees no key"
    if not specs.q.dtype == specs.k.dtype == specs.v.dtype:
        return "MLX's fused attention takes a single dtype"
    # Which sizes have a kernel differs between GPUs and releases, and `force_fused` is MLX's way
    # to ask. The graph that it builds is never evaluated.
    try:
        _attend(signature, _blank(specs.q), _blank(specs.k), _blank(specs.v), force_fused=True)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def _blank(spec: Spec) -> Array:
    return mx.zeros(spec.shape, dtype_in(mx, spec.dtype))


def _attend(signature: Signature, q: Array, k: Array, v: Array, force_fused: bool) -> Array:
    options = signature.options
    heads_first = [x.swapaxes(1, 2) for x in (q, k, v)]
    y = mx.fast.scaled_dot_product_attention(
        *heads_first, scale=scale_of(options), mask=_MASKS[options.window], force_fused=force_fused
    )
    return y.swapaxes(1, 2)


def _bind(signature: Signature) -> Run[Inputs[Array]]:
    rows = signature.specs.q.shape[:3]

    def run(inputs: Inputs[Array], cotangents: Results = ()) -> Results:
        y = _attend(signature, inputs.q, inputs.k, inputs.v, force_fused=False)
        return y, mx.zeros(rows)  # nobody asked for the log-sum-exp

    return run


KERNEL = Kernel(
    op=OP,
    variant="fused",
    summary="mx.fast.scaled_dot_product_attention",
    supports=_supports,
    bind=_bind,
    goes_first=True,
)
