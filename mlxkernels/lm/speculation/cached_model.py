"""A model and its cache, from which drafts can be trimmed whatever kinds of layer it has."""

import copy
import importlib
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.cache import trimming
from mlxkernels.lm.cache.caches import histories, history_of, leaves


class _Checkpoint(NamedTuple):
    """What is needed to come back to a point."""

    held: int
    sizes: list[int | None]  # of each layer that only needs a trim
    attributes: list[tuple[Any, dict[str, Any]]]  # of the other layers


class CachedModel:
    """Feeds a model, and can go back to where its latest call or its latest drafts began.

    `layers` is the list that the model is given, and its entries may be replaced.
    """

    def __init__(self, model: Callable[..., Any], layers: list[Any]) -> None:
        self.model, self.layers = model, layers
        self._rotating = importlib.import_module("mlx_lm.models.cache").RotatingKVCache
        self.held = 0  # the tokens that it has fed and not taken back
        self.can_recover = False  # from an exception. That takes a checkpoint at every call
        self._first: _Checkpoint | None = None
        self._latest: _Checkpoint | None = None
        self._is_drafting = False

    def feed(self, tokens: Array, has_drafts: bool = False, **inputs: Array) -> Any:
        if self._first is None and self.can_recover:
            self._first = self._checkpoint(is_for_one_call=False)
        if not self._is_drafting:
            may_go_back = has_drafts or self.can_recover
            self._latest = self._checkpoint(is_for_one_call=True) if may_go_back else None
        result = self.model(tokens[None], cache=self.layers, **inputs)
        self.held += len(tokens)
        return result

    def give_up_layers(self) -> list[Any]:
        """For a batch, which later puts new ones in their place."""
        layers, self._first, self._latest = list(self.layers), None, None
        self.layers.clear()
        return layers

    def room(self) -> float:
        """The most tokens in one call, so that each sees what it would see alone.

        A full window that keeps its first tokens shows them only to a token that comes alone.
        """
        keeping = [x for x in leaves(self.layers) if self._is_sliding_window(x) and x.keep]
        return min((x.max_size - x.offset for x in keeping), default=math.inf)

    def async_eval(self) -> None:
        """MLX evaluates only a thread's own graphs, and the cache may go on in another thread."""
        logged = [history.latest_inputs() for history in histories(self.layers)]
        namespace("mlx").async_eval([layer.state for layer in self.layers], logged)

    def begin_drafts(self) -> None:
        """Makes the calls up to the next `trim` count as one."""
        self._latest, self._is_drafting = self._checkpoint(is_for_one_call=False), True

    def trim(self, count: int) -> None:
        """Trims the last tokens. If some layer cannot, all go back to the latest checkpoint."""
        if count and all(self._can_trim(layer, count) for layer in leaves(self.layers)):
            self._trim_layers(leaves(self.layers), count)
            self.held -= count
        elif count:
            self._restore(self._latest)
        if count:
            self.async_eval()
        self._is_drafting = False

    def recover(self, most: int) -> None:
        """After an exception, goes back to where all layers agree, and hold up to `most` tokens."""
        self._restore(self._latest if self._latest and self._latest.held <= most else self._first)
        self._is_drafting = False

    def _checkpoint(self, is_for_one_call: bool) -> _Checkpoint:
        """No array is copied until it is written to."""
        sizes: list[int | None] = []
        attributes = []
        for layer in leaves(self.layers):
            is_in_reach = is_for_one_call or not trimming.drops_keys(layer)
            only_trims = is_in_reach and trimming.trims_exactly(layer)
            sizes.append(trimming.size_of(layer, 0) if only_trims else None)
            if sizes[-1] is not None:
                continue
            if history_of(layer):  # our layers give a cache new states
                attributes.append((layer, {"cache": list(layer.cache)}))
            elif is_for_one_call and self._is_sliding_window(
                layer
            ):  # it overwrites only a key that expires
                attributes.append((layer, dict(vars(layer))))
            else:
                attributes.append((layer, copy.deepcopy(vars(layer))))
        return _Checkpoint(self.held, sizes, attributes)

    def _restore(self, checkpoint: _Checkpoint | None) -> None:
        if checkpoint is None:
            return
        for layer, size in zip(leaves(self.layers), checkpoint.sizes, strict=True):
            if size is not None:
                layer.trim(trimming.size_of(layer, 0) - size)
        for layer, attributes in checkpoint.attributes:
            vars(layer).update(attributes)
        self.held = checkpoint.held

    def _is_sliding_window(self, layer: Any) -> bool:
        return type(layer) is self._rotating

    def _can_trim(self, layer: Any, count: int) -> bool:
        if history_of(layer):
            return trimming.reaches(layer, count)
        # After a call of several tokens, a sliding window still holds all that came before them.
        is_after_several = self._latest is not None and self.held - self._latest.held > 1
        is_in_order = self._is_sliding_window(layer) and is_after_several and not self._is_drafting
        if trimming.drops_keys(layer):
            return bool(layer.size() - count >= trimming.shortest(layer, layer.size()))
        return is_in_order or trimming.trims_exactly(layer)

    def _trim_layers(self, layers: Iterable[Any], count: int) -> None:
        for layer in layers:
            if history_of(layer):
                trimming.trim_layer(layer, count)
                continue
            layer.trim(count)
            if self._is_sliding_window(layer):
                layer.keys, layer.values = layer.keys[:, :, :-count], layer.values[:, :, :-count]
