"""Where mlx-lm attends to a quantized cache. Models look that function up at each call."""

import functools
from collections.abc import Callable
from typing import Any

from mlxkernels._arrays import Array
from mlxkernels._math.formats import Format, Store
from mlxkernels._validate import Checker
from mlxkernels.lm import sites
from mlxkernels.lm.paged import Pages
from mlxkernels.ops import _attending as attending

_NAME = "quantized_scaled_dot_product_attention"
_CHECK = Checker("attention")


def _replacement(stock: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(stock)
    def attend(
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
        (B, _, Tq, D), keys = queries.shape, q_keys[0]
        if (
            bits not in (4, 8)
            or keys.ndim != 4
            or len(keys) != B
            or not (mask is None or isinstance(mask, str))
        ):
            return stock(queries, q_keys, q_values, scale, mask, group_size, bits)
        settings = attending.Settings.checked(_CHECK, D, scale, mask is not None, None).paged(
            Format(bits)
        )
        ranges = attending.batch_ranges("mlx", settings.window, Tq, [Tq] * B, [keys.shape[2]] * B)
        call = settings.call(
            _CHECK, "mlx", queries.swapaxes(1, 2), Store(*q_keys), Store(*q_values), ranges
        )
        return attending.run(call, return_lse=True)[0].swapaxes(1, 2)

    attend.reads_pages = True  # type: ignore[attr-defined]
    return attend


def find() -> sites.Site:
    base = sites.module("models.base")
    sites.require_source(base, _NAME, "5f8f13b4")
    sites.require_call(base, "scaled_dot_product_attention", _NAME)
    summary = "attention on 4-bit and 8-bit caches runs on mlxkernels.attention"
    return sites.Site(summary, [(base, _NAME, _replacement(getattr(base, _NAME)))])
