"""Rows that share each call of the model. A row that is alone keeps its own cache."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array
from mlxkernels.kv.layer_cache import AttentionCache
from mlxkernels.lm.cache import trimming
from mlxkernels.lm.cache.caches import history_of, leaves
from mlxkernels.lm.cache.ragged import RaggedCache
from mlxkernels.lm.speculation.row import Row
from mlxkernels.lm.speculation.scheduler import MOST_DRAFTS

_SETTINGS = ("bits", "group_size", "max_size", "_options")


class Batch:
    def __init__(self, row: Row) -> None:
        self.rows = [row]
        self._layers: list[Any] = []  # of all rows together, once there are several
        self._layout: Hashable = None
        self._room = 1

    @property
    def is_ahead(self) -> bool:
        """Whether a step has been started whose tokens have not been read."""
        return self.rows[0].ahead is not None

    @property
    def is_settled(self) -> bool:
        """Whether its cache holds all but the last token of each row."""
        return not self.is_ahead and len(self.rows[0].unread) == 1

    @property
    def nbytes(self) -> int:
        own = [layer for row in self.rows for layer in row.layers]
        return sum(layer.nbytes for layer in leaves([*self._layers, *own]))

    def layout(self) -> Hashable:
        """Batches can be joined if theirs are equal. An empty cache has no shape yet."""
        if len(self.rows) > 1:
            return self._layout
        layers = list(leaves(self.rows[0].cached.layers))
        if not all(map(_can_merge, layers)) or all(layer.empty() for layer in layers):
            return self
        return repr(
            [(type(x), x.empty(), [getattr(x, name, None) for name in _SETTINGS]) for x in layers]
        )

    def room(self) -> float:
        """The most tokens of a row in one step, all but the first of which it can take back."""
        return self._room if len(self.rows) > 1 else self.rows[0].cached.room()

    def join(self, rows: Sequence[Row]) -> None:
        """Adds rows that were alone. They and this batch are settled, and have one layout."""
        self._layout = self.layout()
        merging = rows if len(self.rows) > 1 else [*self.rows, *rows]
        merged = _merged(row.cached.give_up_layers() for row in merging)
        if len(self.rows) > 1:
            for own, other in zip(self._layers, merged, strict=True):
                own.extend(other)
        else:
            self._layers = merged
        self.rows += rows
        self._room = 1 + min([MOST_DRAFTS, *map(_reach, leaves(self._layers))])

    def remove(self, leaving: Sequence[Row]) -> None:
        """Each of them that has not failed gets its own cache back."""
        kept = [index for index, row in enumerate(self.rows) if row not in leaving]
        if len(self.rows) > 1:
            for index, row in enumerate(self.rows):
                if row.error is None and (row in leaving or len(kept) == 1):
                    row.cached.layers[:] = [layer.extract(index) for layer in self._layers]
            self._layers = self._layers if len(kept) > 1 else []
            for layer in self._layers:
                layer.filter(kept)
        self.rows = [self.rows[index] for index in kept]

    def feed(self, tokens: Array, has_drafts: bool) -> tuple[Array, Sequence[Array | None]]:
        """The logits of `[B, T]` tokens, and each row's hidden states if its drafter needs them."""
        first, T = self.rows[0], tokens.shape[1]
        if len(self.rows) == 1:
            logits, hidden = first.cached.feed(tokens[0], has_drafts, **first.inputs_for(T))
            return logits, [hidden]
        logits, hidden = first.cached.model(tokens, cache=self._layers)
        for row in self.rows:
            row.cached.held += T
        return logits, [None if hidden is None else hidden[b : b + 1] for b in range(len(tokens))]

    def drop_drafts(self) -> None:
        """Each row takes back those that it has not accepted, and any padding."""
        counts = [row.cached.held - row.agreed for row in self.rows]
        if len(self.rows) == 1:
            self.rows[0].cached.trim(counts[0])
        elif any(counts):
            trimming.trim_rows(self._layers, np.array(counts))
            for row in self.rows:
                row.cached.held = row.agreed


def _can_merge(layer: Any) -> bool:
    """mlx-lm's batch of sliding windows would forget the first tokens that a window keeps."""
    return RaggedCache.takes(layer) or (hasattr(layer, "merge") and not getattr(layer, "keep", 0))


def _merged(caches: Iterable[Sequence[Any]]) -> list[Any]:
    merged = []
    for layers in zip(*caches, strict=True):
        kind: Any = type(layers[0])
        if hasattr(layers[0], "caches"):
            merged.append(kind(*_merged(layer.caches for layer in layers)))
        else:
            merged.append((RaggedCache if RaggedCache.takes(layers[0]) else kind).merge(layers))
    return merged


def _reach(layer: Any) -> int:
    """How many of its latest tokens each row of a batched layer can take back by itself."""
    if history := history_of(layer):
        return history.options.window
    return MOST_DRAFTS if isinstance(layer, RaggedCache | AttentionCache) else 0
