"""What all rows of a loop have in common: the model, its drafter, and their caches' format."""

import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlxkernels.core.arrays import namespace
from mlxkernels.core.checks import Checker
from mlxkernels.lm.cache import caches
from mlxkernels.lm.cache.options import quantizable
from mlxkernels.lm.speculation import drafters


class Quantizer(NamedTuple):
    """mlx-lm's rule: after a step, a cache of `start` tokens or more is quantized."""

    start: int = 5000
    group_size: int = 64
    bits: int | None = None

    @classmethod
    def fitting(cls, model: Any, start: int, group_size: int | None, bits: int) -> "Quantizer":
        """Without a group size, it takes mlx-lm's or else a smaller one.

        Raises:
            ValueError: The model cannot use such a cache. mlx-lm would find that out only at
                `start`, in the middle of an answer.
        """
        tokens = namespace("mlx").array([[0, 0]])
        for size in (64, 32) if group_size is None else (group_size,):
            cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)
            try:
                model(tokens, cache=cache)
                cls(0, size, bits).apply(cache)
                model(tokens, cache=cache)
                return cls(start, size, bits)
            except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
                cause = str(error).partition("\n")[0]
        raise ValueError(f"this model's cache cannot take {bits} bits in groups of {size}: {cause}")

    def apply(self, layers: list[Any]) -> None:
        if self.bits is not None:
            importlib.import_module("mlx_lm.generate").maybe_quantize_kv_cache(layers, *self)

    def room(self, layers: list[Any]) -> float:
        """How many more tokens these layers take before that happens."""
        rooms = [self.start - layer.offset for layer in quantizable(layers)] if self.bits else []
        return min(rooms, default=math.inf)


class Decoder(NamedTuple):
    model: Any
    draft: Any = None  # "lookup", a head or a second model
    quantizer: Quantizer = Quantizer()

    @property
    def has_second_model(self) -> bool:
        head = importlib.import_module("mlxkernels.lm.speculation.mtp_head").MtpHead
        return self.draft is not None and not isinstance(self.draft, (str, head))

    def new_cache(self, max_kv_size: int | None = None) -> list[Any]:
        """The model's layers, followed by those from which its drafter can resume."""
        return [*self._model_cache(max_kv_size), *self._drafter_cache()]

    def split(self, check: Checker, given: list[Any] | None) -> tuple[list[Any], list[Any]]:
        """The model's layers and the drafter's. A second model gets new ones if it has none."""
        own, others = self._model_cache(), self._drafter_cache()
        fresh, count, added = own + others, len(own), len(others)
        given = own if given is None else given
        # mlx-lm also counts layers that have no cache.
        if len(given) not in (count, len(fresh), len(self.model.layers) + added):
            expected = " or ".join(map(str, sorted({count, len(fresh)})))
            raise check.value_error(f"prompt_cache has {len(given)} layers; expected {expected}.")
        own, others = given[:count], others if self.has_second_model else []
        if added and len(given) > count:
            others = given[-added:]
        for like, layer in zip(caches.leaves(fresh), caches.leaves(own + others), strict=False):
            if caches.history_of(like):
                caches.adopt(layer)  # it may come from a file, or from before the patch
        return own, others

    def drafter(self, layers: list[Any], earlier: Sequence[int]) -> drafters.Drafter:
        """One row's. `earlier` are the tokens that its cache already holds."""
        if self.draft is None:
            return drafters.Drafter()
        if isinstance(self.draft, str):
            return drafters.Lookup(earlier)
        if self.has_second_model:
            return drafters.SecondModel(self.draft, layers, self.quantizer.apply)
        return drafters.PredictionHead(self.draft, self.model, layers)

    def _model_cache(self, max_kv_size: int | None = None) -> list[Any]:
        stock = importlib.import_module("mlx_lm.models.cache")
        return list(stock.make_prompt_cache(self.model, max_kv_size))

    def _drafter_cache(self) -> list[Any]:
        stock = importlib.import_module("mlx_lm.models.cache")
        if self.has_second_model:
            return list(stock.make_prompt_cache(self.draft))
        return [stock.KVCache()] if callable(self.draft) else []


def check_draft(check: Checker, draft: object, names: Sequence[str | None]) -> None:
    """Raises unless this is one of the names, a head or a model."""
    is_name = draft is None or isinstance(draft, str)
    if not (draft in names if is_name else callable(draft) and hasattr(draft, "layers")):
        found = repr(draft) if is_name else f"a {type(draft).__name__}"
        expected = f"{', '.join(map(repr, names))}, a head from mk.lm.load_mtp, or a model"
        raise check.value_error(f"draft is {found}; expected {expected}.")
