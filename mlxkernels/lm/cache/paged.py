"""`mk.lm.paged_cache`: an `mk.KVCache` in the place of each of mlx-lm's plain KV caches."""

import importlib
from collections.abc import Sequence
from typing import Any, NoReturn

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.kv.cache import Ends, KVCache
from mlxkernels.kv.layer_cache import AttentionCache
from mlxkernels.lm.cache.caches import leaves, replaced

_HEAD_DIMS = "_mlxkernels_head_dims"  # an attribute of a model that is known to read pages
_DEFAULTS = {"format": "bfloat16", "page_size": 64, "group_size": None}


def paged_cache(
    model: Any,
    *,
    format: str | None = None,
    page_size: int | None = None,
    group_size: int | None = None,
) -> list[Any]:
    """A prompt cache whose full-attention layers are paged, in one of `mk.KVCache`'s formats.

    Use it under `mk.patch()`, as `prompt_cache` in `generate`, or one for each prompt as
    `prompt_caches` in `batch_generate`. By default pages hold 64 tokens in bfloat16, but a cache of
    `mk.nn.Attention` keeps each setting of its own that is not given here. Other layers keep the
    caches that mlx-lm gives them.

    Raises:
        UnsupportedError: The model's attention cannot read pages.
    """
    named = {"format": format, "page_size": page_size, "group_size": group_size}
    options: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
    KVCache(0, 1, 128, **options)  # checks them now
    make_plain = importlib.import_module("mlx_lm.models.cache").make_prompt_cache
    if is_attention_patched() and _HEAD_DIMS not in vars(model):
        require_reads_pages(model, probe := with_pages(make_plain(model), {"format": "bfloat16"}))
        filled = [x for x in leaves(probe) if isinstance(x, PagedLayer) and any(x.lengths)]
        vars(model)[_HEAD_DIMS] = {layer.pages._D for layer in filled}
    for head_dim in vars(model).get(_HEAD_DIMS, ()):
        KVCache(0, 1, head_dim, **options)
    return with_pages(make_plain(model), options, _DEFAULTS)


def is_attention_patched() -> bool:
    base = importlib.import_module("mlx_lm.models.base")
    return hasattr(base.quantized_scaled_dot_product_attention, "reads_pages")


def require_reads_pages(model: Any, cache: list[Any]) -> None:
    """A model that bypasses mlx-lm's attention would fail with an error that names no cause."""
    try:
        model(namespace("mlx").array([[0, 0]]), cache=cache)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        _unsupported(f"This model's attention cannot read these pages ({cause})")


def with_pages(
    cache: Sequence[Any], options: dict[str, Any], defaults: dict[str, Any] | None = None
) -> list[Any]:
    """`defaults` are for mlx-lm's layers, which have no options of their own."""
    plain = importlib.import_module("mlx_lm.models.cache").KVCache
    paged = replaced(cache, plain, lambda layer: PagedLayer((defaults or {}) | options))
    return replaced(paged, AttentionCache, lambda layer: layer.empty_with(options))


def has_pages(cache: Sequence[Any]) -> bool:
    return any(isinstance(layer, AttentionCache) for layer in leaves(cache))


def _unsupported(what: str) -> NoReturn:
    raise UnsupportedError(f"[paged_cache] {what}.")


class Pages:
    """What a layer gets for its keys and for its values. Only the patched attention reads it."""

    def __init__(self, cache: KVCache, lengths: Sequence[int] | None) -> None:
        self._cache, self._lengths = cache, lengths

    def attend(self, queries: Array, scale: float, mask: Any) -> Array:
        if not (mask is None or isinstance(mask, str)):
            _unsupported("This model has a mask of its own")
        y: Any = self._cache.attend(
            queries.swapaxes(1, 2), lengths=self._lengths, scale=scale, causal=mask is not None
        )
        return y.swapaxes(1, 2)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        _unsupported("This model reads its keys directly")


class PagedLayer(AttentionCache):
    """What the attention of mlx-lm's own models calls."""

    bits = group_size = None  # having `bits` sends a layer to mlx-lm's quantized attention

    @property
    def offset(self) -> int | Array:
        lengths = self.lengths
        return lengths[0] if len(set(lengths)) == 1 else namespace("mlx").array(lengths)

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> str:
        if return_array or window_size is not None:
            _unsupported("This model needs its mask as an array")
        return "causal"

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Pages, Pages]:
        if not is_attention_patched():
            _unsupported("This cache works only under mk.patch()")
        if keys.shape != values.shape:
            _unsupported(f"Keys of {keys.shape} and values of {values.shape} differ in shape")
        lengths = self.unpadded(keys.shape[2])
        self.append(keys.swapaxes(1, 2), values.swapaxes(1, 2), lengths)
        return Pages(self.pages, lengths), Pages(self.pages, lengths)

    def ends(self, rows: int, T: int, locks: list[Any]) -> Ends | None:
        """For a recorded step, which writes T tokens into each row's last page by itself."""
        if self._cache is None or self._remaining is not None:
            return None
        return self._cache._ends(rows, T, locks)
