"""MLX's own fused attention, for the calls in which it computes the same as ours.

Its kernels differ from ours on inputs that are not finite, which a few operations around it mend.
Those for a few queries skip hidden keys, and give zero where all scores are -inf. Those for many
multiply hidden values by zero, and give hidden keys the weight where all other scores are -inf.
"""

from typing import Any

import mlx.core as mx

from mlxkernels.core import hardware
from mlxkernels.core.arrays import Array, Spec, dtype_in
from mlxkernels.core.kernel import Kernel, Run
from mlxkernels.core.op import Results
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Inputs, Options, Signature, scale_of
from mlxkernels.ops.attention.key_ranges import Window
from mlxkernels.ops.attention.non_finite import with_nans

_MASKS = {Window(None, None): None, Window(None, 0): "causal"}
# The most that MLX's Metal kernels for a few queries take: tokens, and rows of one key head.
_FEW_QUERIES, _FEW_ROWS = 8, 32
LACKS_AN_OPTION = "MLX's fused attention lacks an option of this call"


def has_extras(signature: Signature) -> bool:
    """Whether the call asks for more than plain or causal attention."""
    options = signature.options
    is_special = options.needs_lse or options.softcap or options.splits
    has_mask = signature.specs.seen is not None or signature.specs.bias is not None
    return bool(is_special) or has_mask or options.window not in _MASKS


def _supports(signature: Signature) -> str | None:
    specs, options = signature.specs, signature.options
    if hardware.mlx_platform() == "cpu":
        return "MLX has no fused attention on a CPU"
    is_dense = specs.table is None and specs.ranges is None and not options.heads_first
    if not is_dense or has_extras(signature):
        return LACKS_AN_OPTION
    if _MASKS[options.window] and specs.q.shape[1] > specs.k.shape[1]:
        return "MLX's fused attention takes no query that sees no key"
    if not specs.q.dtype == specs.k.dtype == specs.v.dtype:
        return "MLX's fused attention takes a single dtype"
    return refusal(options, specs.q, specs.k, specs.v)


def refusal(options: Options, *specs: Spec) -> str | None:
    """Why MLX has no kernel for such q, k and v. That differs between GPUs and releases.

    `force_fused` is MLX's way to ask. The graph that it builds is never evaluated.
    """
    q, k, v = (mx.zeros(spec.shape, dtype_in(mx, spec.dtype)) for spec in specs)
    try:
        _attend(options, q, k, v, force_fused=True)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def _attend(options: Options, q: Array, k: Array, v: Array, force_fused: bool) -> mx.array:
    heads_first = [x.swapaxes(1, 2) for x in (q, k, v)]
    y: mx.array = mx.fast.scaled_dot_product_attention(
        *heads_first, scale=scale_of(options), mask=_MASKS[options.window], force_fused=force_fused
    )
    return y.swapaxes(1, 2)


def _multiplies_hidden_values(signature: Signature) -> bool:
    (_, Tq, H, _), Hk = signature.specs.q.shape, signature.specs.k.shape[2]
    if Tq == 1 or not _MASKS[signature.options.window]:
        return False
    return hardware.mlx_platform() != "metal" or Tq > _FEW_QUERIES or Tq * H // Hk > _FEW_ROWS


def _nan_unless_finite(x: mx.array) -> mx.array:
    """[..., 1]: zero for each vector that is finite, and NaN for any other."""
    return x @ mx.zeros((x.shape[-1], 1), x.dtype)


def _attend_to_visible(
    options: Options, q: mx.array, k: mx.array, v: mx.array, force_fused: bool
) -> Any:
    """Every query sees the first key, so scores that are all -inf show in that key or in q."""
    y = _attend(options, q, k, v, force_fused)
    by_key_head = (*q.shape[:2], k.shape[2], -1)
    zero_or_nan = q.reshape(*by_key_head, q.shape[3]) @ (k[:, :1, :, :, None] * 0)
    return mx.where(y == 0, zero_or_nan.reshape(*q.shape[:3], 1), y)


def _attend_causally(
    options: Options, q: mx.array, k: mx.array, v: mx.array, force_fused: bool
) -> Any:
    """A score is not finite if its query or its key is not, and a softmax needs one that is."""
    Tq, is_finite = q.shape[1], mx.abs(v) < mx.inf
    y = _attend(options, q, k, mx.where(is_finite, v, 0), force_fused)
    sees_a_finite_key = mx.cummax(_nan_unless_finite(k) == 0, axis=1)[:, -Tq:]
    sees_only_finite_values = mx.cummin(is_finite, axis=1)[:, -Tq:]
    is_spoilt = ~(sees_a_finite_key & sees_only_finite_values)
    return with_nans(mx, y + _nan_unless_finite(q), is_spoilt)


def in_bounded_memory(options: Options, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """For sizes that have no `refusal`. Left to itself, MLX may prefer a whole matrix of scores."""
    attend = _attend_causally if _MASKS[options.window] else _attend_to_visible
    return attend(options, q, k, v, force_fused=q.shape[1] > _FEW_QUERIES)


def _bind(signature: Signature) -> Run[Inputs[Array]]:
    rows = signature.specs.q.shape[:3]
    attend = _attend_causally if _multiplies_hidden_values(signature) else _attend_to_visible

    def run(inputs: Inputs[Any], cotangents: Results = ()) -> Results:
        y = attend(signature.options, inputs.q, inputs.k, inputs.v, force_fused=False)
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
