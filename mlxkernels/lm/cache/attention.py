"""Where mlx-lm attends to a quantized cache. Models look that function up at each call."""

import functools
from collections.abc import Callable
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.checks import Checker
from mlxkernels.lm.cache.paged import Pages
from mlxkernels.lm.families import upstream
from mlxkernels.lm.patching import patch_targets, trial
from mlxkernels.ops.attention.arguments import checked_options
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Inputs, Options
from mlxkernels.ops.kv_quantize.formats import Format
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call

_NAME = "quantized_scaled_dot_product_attention"
_PARAMETERS = ("queries", "q_keys", "q_values", "scale", "mask", "group_size", "bits")


@functools.lru_cache(maxsize=16)
def _options(scale: float, causal: bool, bits: int) -> Options:
    options = checked_options(Checker(OP.name), scale, causal, window=None, needs_lse=False)
    return options._replace(form=Format(bits), heads_first=True)


def _attend(
    stock: Callable[..., Array],
    queries: Array,
    q_keys: Any,
    q_values: Any,
    scale: float,
    mask: Any,
    group_size: int = 64,
    bits: int = 8,
) -> Array:
    if isinstance(q_keys, Pages):
        return q_keys.attend(queries, scale, mask)
    is_plain = bits in (4, 8) and (mask is None or isinstance(mask, str))
    if not is_plain or q_keys[0].ndim != 4 or len(q_keys[0]) != len(queries):
        return stock(queries, q_keys, q_values, scale, mask, group_size, bits)
    (k, k_scales, k_biases), (v, v_scales, v_biases) = q_keys, q_values
    inputs = Inputs(queries.swapaxes(1, 2), k, v, k_scales, k_biases, v_scales, v_biases)
    options = _options(float(scale), mask is not None, bits)
    # In mlx-lm's own attention a NaN in a value reaches the queries that do not see it.
    hides_keys = mask is not None and queries.shape[2] > 1
    stock_kernels = None if hides_keys else upstream.Library.LM
    y, _ = dispatch.run(Call(OP, inputs, options, upstream=stock_kernels))
    return y.swapaxes(1, 2)


def _require_same_attention(title: str, stock: Callable[..., Array]) -> None:
    mx = namespace("mlx")
    with trial.trying(title) as random:
        q = trial.noise(random, 2, 3, 4, 32)
        for bits, mask in ((4, None), (8, "causal")):
            stores = [mx.quantize(trial.noise(random, 2, 2, 5, 32), 32, bits) for _ in range(2)]
            (k, k_scales, k_biases), (v, v_scales, v_biases) = stores
            inputs = Inputs(q, k, v, k_scales, k_biases, v_scales, v_biases)
            ours, _ = OP.definition(mx, inputs, _options(0.3, mask is not None, bits))
            theirs = stock(q.swapaxes(1, 2), *stores, 0.3, mask, 32, bits)
            trial.require_same([theirs.swapaxes(1, 2)], [ours])


def find() -> patch_targets.Site:
    base = patch_targets.module("models.base")
    stock = patch_targets.function_in(base, _NAME)
    patch_targets.require_parameters(base, _NAME, _PARAMETERS)
    _require_same_attention(f"{base.__name__}.{_NAME}", stock)
    patch_targets.require_call(base, "scaled_dot_product_attention", _NAME)
    summary = "attention on 4-bit and 8-bit caches runs on mlxkernels.attention"
    _, _, attend = change = patch_targets.around(base, _NAME, _attend)
    return patch_targets.Site(summary, [change, (attend, "reads_pages", True)])
