"""Where mlx-lm attends to a quantized cache. Models look that function up at each call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.checks import Checker
from mlxkernels.lm.cache.paged import Pages
from mlxkernels.lm.cache.ragged import RaggedKeys
from mlxkernels.lm.families import upstream
from mlxkernels.lm.patching import patch_targets, trial
from mlxkernels.ops.attention.arguments import checked_options
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import MAX_TOKENS, Inputs, Options, ragged_ranges
from mlxkernels.ops.kv_quantize.formats import Format
from mlxkernels.runtime import dispatch, plans
from mlxkernels.runtime.call import Call

_NAME = "quantized_scaled_dot_product_attention"
_PARAMETERS = ("queries", "q_keys", "q_values", "scale", "mask", "group_size", "bits")

Shape: TypeAlias = tuple[int, ...]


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
    if bits not in (4, 8) or not (mask is None or isinstance(mask, str)):
        return stock(queries, q_keys, q_values, scale, mask, group_size, bits)
    (k, k_scales, k_biases), (v, v_scales, v_biases) = q_keys, q_values
    shape, k_shape = queries.shape, k.shape
    if len(k_shape) != 4 or k_shape[0] != shape[0]:
        return stock(queries, q_keys, q_values, scale, mask, group_size, bits)
    inputs = Inputs(queries.swapaxes(1, 2), k, v, k_scales, k_biases, v_scales, v_biases)
    if isinstance(q_keys, RaggedKeys):
        options, (B, _, T, _) = _options(float(scale), True, bits), shape
        ranges = ragged_ranges("mlx", options.window, T, (T,) * B, q_keys.lengths)
        return dispatch.run(Call(OP, inputs._replace(ranges=ranges), options))[0].swapaxes(1, 2)

    # From one token to the next only the number of keys differs, so the last plan is tried first.
    looks = _looks(inputs, shape, k_shape, float(scale), mask is None, bits)
    last_looks, run = plans.shortcuts.get(_NAME, (None, None))
    if looks == last_looks and plans.watcher.get() is None:
        return run(inputs)[0].swapaxes(1, 2)

    options = _options(float(scale), mask is not None, bits)
    # In mlx-lm's own attention a NaN in a value reaches the queries that do not see it.
    hides_keys = mask is not None and shape[2] > 1
    plan = plans.find(
        Call(OP, inputs, options, upstream=None if hides_keys else upstream.Library.LM)
    )
    if shape[2] == 1 and k_shape[2] < MAX_TOKENS and plan.prepare is None:
        plans.shortcuts[_NAME] = looks, plan.run
    return plan.run_unprepared(inputs, ())[0].swapaxes(1, 2)


def _looks(inputs: Sequence[Any], shape: Shape, k_shape: Shape, *settings: object) -> list[object]:
    """All on which the plan for one query depends. A list is compared, and needs no hash."""
    q, k, v, k_scales, k_biases, v_scales, v_biases = inputs[:7]
    mx, v_shape = namespace("mlx"), v.shape
    return [
        *(shape, k_shape[1], k_shape[2].bit_length(), k_shape[3], settings),
        *(k_shape[:3] == v_shape[:3], v_shape[3:], k_scales.shape[3:], v_scales.shape[3:]),
        *(
            q.dtype,
            k.dtype,
            v.dtype,
            k_scales.dtype,
            k_biases.dtype,
            v_scales.dtype,
            v_biases.dtype,
        ),
        mx.default_device() == mx.cpu,
        *map(environment.raw_value, OP.variables),
    ]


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
