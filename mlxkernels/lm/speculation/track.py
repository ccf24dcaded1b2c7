"""A model's cache that can take back the tokens of a guess, whatever kinds of layer it has."""

import copy
import importlib
import math
from collections.abc import Callable, Iterable
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm import trimming
from mlxkernels.rollback.caches import history_of, leaves


class Track:
    """Feeds a model. Between `mark` and `take_back`, what it feeds is only a guess.

    `layers` is the list that the model is given, and its entries may be replaced.
    """

    def __init__(self, model: Callable[..., Any], layers: list[Any]) -> None:
        self._model, self.layers = model, layers
        self._saved: list[tuple[Any, dict[str, Any]]] = []
        self._calls: list[int] = []  # the tokens of each call since the mark
        self._is_marked = False
        self._rotating = importlib.import_module("mlx_lm.models.cache").RotatingKVCache

    def feed(self, tokens: Array) -> Any:
        self._calls = [*self._calls, len(tokens)] if self._is_marked else []
        return self._model(tokens[None], cache=self.layers)

    def room(self) -> float:
        """The most tokens in one call, so that each sees what it would see alone.

        A full window that keeps its first tokens shows them only to a token that comes alone.
        """
        keeping = [x for x in leaves(self.layers) if self._slides(x) and x.keep]
        return min((x.max_size - x.offset for x in keeping), default=math.inf)

    def start_computing(self) -> None:
        """MLX evaluates only a thread's own graphs, and the cache may go on in another thread."""
        histories = filter(None, map(history_of, leaves(self.layers)))
        logged = [history.latest_inputs() for history in histories]
        namespace("mlx").async_eval([layer.state for layer in self.layers], logged)

    def mark(self, is_one_call: bool = False) -> None:
        """Keeps what is needed to come back here. No array is copied until it is written to."""
        self._calls, self._is_marked = [], True
        self._saved = [
            (layer, _copy_of(layer))
            for layer in leaves(self.layers)
            if not trimming.forgets_exactly(layer) and not (is_one_call and self._slides(layer))
        ]

    def take_back(self, count: int) -> int:
        """Forgets the last tokens. If some layer cannot, all go back to the mark.

        It gives how many were forgotten.
        """
        if count and all(self._can_forget(layer, count) for layer in leaves(self.layers)):
            self._forget(leaves(self.layers), count)
        elif count:
            count, restored = sum(self._calls), {id(layer) for layer, _ in self._saved}
            self._forget([x for x in leaves(self.layers) if id(x) not in restored], count)
            for layer, attributes in self._saved:
                vars(layer).update(attributes)
        if count:
            self.start_computing()
        self._saved, self._is_marked = [], False
        return count

    def _slides(self, layer: Any) -> bool:
        return type(layer) is self._rotating

    def _can_forget(self, layer: Any, count: int) -> bool:
        if history_of(layer):
            return trimming.reaches(layer, count)
        # After a call of several tokens, a sliding window still holds all that came before them.
        is_in_order = self._slides(layer) and len(self._calls) == 1 and self._calls[0] > 1
        return is_in_order or trimming.forgets_exactly(layer)

    def _forget(self, layers: Iterable[Any], count: int) -> None:
        for layer in layers:
            if history_of(layer):
                trimming.trim_layer(layer, count)
                continue
            layer.trim(count)
            if self._slides(layer):
                layer.keys, layer.values = layer.keys[:, :, :-count], layer.values[:, :, :-count]


def _copy_of(layer: Any) -> dict[str, Any]:
    """Our layers give a cache new states. Others may write into the arrays that it has."""
    return {"cache": list(layer.cache)} if history_of(layer) else copy.deepcopy(vars(layer))
