"""Matches every tensor of an adapter with the base, before anything is written."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlxkernels.core.arrays import HostArray
from mlxkernels.core.errors import MergeError
from mlxkernels.merging import arithmetic, tensors
from mlxkernels.merging.checkpoint import Checkpoint
from mlxkernels.merging.layout import Block, Layout, Matrix, is_embedding, transposed
from mlxkernels.merging.updates import Adapter, Added, Factors, LowRank, Rows, Whole

Edit = Callable[[HostArray], None]  # changes one of the base's tensors in place


class _Conversion(NamedTuple):
    """From the adapter's conventions to the base's."""

    factor: HostArray | float = 1.0
    shift: float = 0.0

    def __call__(self, x: HostArray) -> HostArray:
        is_plain = self.shift == 0 and np.all(self.factor == 1)
        return x if is_plain else x.astype(np.float32) * self.factor + self.shift


def _squeezed(shape: Sequence[int]) -> list[int]:
    """The libraries put a depthwise convolution's axis of one in different places."""
    return [size for size in shape if size != 1]


def _is_by_token(name: str) -> bool:
    return is_embedding(name) or "lm_head" in name


class Plan:
    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self.weights, self.config = dict(base.weights), copy.deepcopy(base.config)
        self.shapes = {name: weight.entry.shape for name, weight in self.weights.items()}
        self.edits: dict[str, list[Edit]] = {}
        self.notes = list(adapter.notes)
        self._is_mlx, self.layout = adapter.is_mlx, Layout(base, self.shapes)
        # Experts that lie in many tensors share one pair of factors.
        self._load = functools.lru_cache(maxsize=2)(lambda load: load())
        self._tied = self._tie(adapter.whole)
        for whole in adapter.whole:
            self._replace(whole)
        self._resize_vocabulary()
        for update in adapter.others(self.layout):
            if isinstance(update, LowRank):
                self._add_low_rank(update)
            elif isinstance(update, Rows):
                self._set_rows(update)
            else:
                self._add(update)

    def _tie(self, whole: Sequence[Whole]) -> list[str]:
        """The tensors that hold the tied embedding. If the adapter parts them, a head is added."""
        layout = self.layout
        embeddings = [
            name
            for name in self.shapes
            if is_embedding(name) and re.fullmatch(r"\w+(?<!wpe)", layout.spelled(name))
        ]
        if len(embeddings) != 1 or not layout.is_tied:
            layout.is_tied = False
            return []
        (embedding,), head = embeddings, layout.tensor("lm_head.weight")
        saved = [
            x for x in whole if layout.spelled(x.name) in ("lm_head", layout.spelled(embedding))
        ]
        differ = len(saved) > 1 and not np.array_equal(saved[0].value.read(), saved[1].value.read())
        if not differ and not any(x.unties for x in saved):
            if head is None:
                layout.alias("lm_head", embedding)
            return [embedding, *filter(None, [head])]
        if head is None:
            head = "language_model." * embedding.startswith("language_model.") + "lm_head.weight"
            weight = self.weights[embedding]
            stems = embedding.removesuffix("weight"), head.removesuffix("weight")
            self.weights[head] = weight._replace(
                parts={name.replace(*stems): x for name, x in weight.parts.items()}
            )
            self.shapes[head] = self.shapes[embedding]
            layout.alias("lm_head", head)
        self._set("tie_word_embeddings", False)
        self.config["tie_word_embeddings"] = layout.is_tied = False
        self.notes.append(
            "The adapter trained the head apart from the embedding, so they are untied."
        )
        return []

    def _set(self, key: str, value: object) -> None:
        for section in (self.config, self.config.get("text_config")):
            if isinstance(section, dict) and key in section:
                section[key] = value

    def _edit(self, tensor: str, edit: Edit) -> None:
        if (dtype := self.weights[tensor].entry.dtype) not in tensors.FLOATS:
            raise MergeError(f"the base's {tensor} has dtype {dtype}, which cannot be changed.")
        for name in self._tied if tensor in self._tied else [tensor]:
            self.edits.setdefault(name, []).append(edit)

    def _conversion(self, name: str) -> _Conversion:
        if self._is_mlx == self.layout.is_converted:
            return _Conversion()
        factor, shift = self.layout.conversion(name)
        return _Conversion(1 / factor, -shift) if self._is_mlx else _Conversion(factor, shift)

    def _matrices(self, name: str, shape: Sequence[int], flip: bool = False) -> list[Matrix]:
        """Checked against `shape`, which is [E, rows, columns]."""
        if not (matrices := self.layout.matrices(name)):
            raise MergeError(f"the adapter's {name} has no match in the base.")
        if flip and all(len(matrix) == 1 for matrix in matrices):
            matrices = [[transposed(block)] for (block,) in matrices]
        for matrix in matrices:
            found = len(matrices), sum(block.rows for block in matrix), matrix[0].columns
            if found != tuple(shape) or any(block.columns != shape[2] for block in matrix):
                ours, theirs = (tuple(s[s[0] == 1 :]) for s in (shape, found))
                hint = " If the vocabulary grew, the adapter must hold the grown embedding."
                hint = hint if _is_by_token(name) else ""
                raise MergeError(
                    f"the adapter's {name} has shape {ours}, and the base's has {theirs}.{hint}"
                )
        return matrices

    def _each_block(
        self, matrices: Sequence[Matrix], change: Callable[[HostArray, int, slice], None]
    ) -> None:
        """`change` gets a view of a block, its expert, and its rows in the adapter's tensor."""

        def edit(block: Block, expert: int, first: int, x: HostArray) -> None:
            change(block.of(x), expert, slice(first, first + block.rows))

        for expert, matrix in enumerate(matrices):
            first = 0
            for block in matrix:
                self._edit(block.tensor, functools.partial(edit, block, expert, first))
                first += block.rows

    def _replace(self, update: Whole) -> None:
        name, value, convert = update.name, update.value, self._conversion(update.name)
        if (tensor := self.layout.tensor(name)) is None:
            shape = (1, 1, 1, *value.shape)[-3:]

            def change(block: HostArray, expert: int, rows: slice) -> None:
                block[:] = convert(self._load(value.read)).reshape(shape)[expert, rows]

            self._each_block(self._matrices(name, shape), change)
            return
        shape = self.shapes[tensor]
        if _is_by_token(name) and shape[1:] == value.shape[1:]:
            self.shapes |= dict.fromkeys(
                self._tied if tensor in self._tied else [tensor], value.shape
            )
        elif _squeezed(shape) != _squeezed(value.shape):
            raise MergeError(
                f"the adapter's {name} has shape {value.shape}, and the base's has {shape}."
            )
        self._edit(tensor, lambda x: np.copyto(x, convert(value.read()).reshape(x.shape), "unsafe"))

    def _resize_vocabulary(self) -> None:
        before = {name: weight.entry.shape for name, weight in self.weights.items()}
        for name in (name for name, shape in self.shapes.items() if shape != before[name]):
            old, new = before[name][0], self.shapes[name][0]
            for other, shape in self.shapes.items():
                if _is_by_token(other) and before[other][0] == old and shape[0] != new:
                    raise MergeError(
                        f"the adapter gives {name} {new} tokens, but {other} has {shape[0]}."
                    )
            self._set("vocab_size", new)

    def _add_low_rank(self, update: LowRank) -> None:
        convert = self._conversion(update.name)
        matrices = self._matrices(update.name, update.shape, update.transposed)
        if matrices[0][0].tensor in self._tied and not self._is_mlx:
            self.notes.append(
                f"{update.name} is tied, so the head and the embedding both change, as in PEFT."
            )

        def change(block: HostArray, expert: int, rows: slice) -> None:
            a, b, magnitudes = self._load(update.load)
            if magnitudes is not None:
                magnitudes = convert(magnitudes[:, None])[rows]
            arithmetic.add_low_rank(
                block, Factors(a[expert], convert(b[expert])[rows], magnitudes), update.scale
            )

        self._each_block(matrices, change)

    def _tensor(self, name: str) -> str:
        if (tensor := self.layout.tensor(name)) is None:
            raise MergeError(f"the adapter's {name} has no match in the base.")
        return tensor

    def _set_rows(self, update: Rows) -> None:
        tensor, (name, indices, value) = self._tensor(update.name), update
        rows, *columns = self.shapes[tensor]
        if value.shape != (len(indices), *columns) or not all(0 <= i < rows for i in indices):
            raise MergeError(
                f"the trained tokens of {name} do not fit its shape, {self.shapes[tensor]}."
            )
        convert = self._conversion(name)
        self._edit(tensor, lambda x: x.__setitem__(indices, convert(value.read())))

    def _add(self, update: Added) -> None:
        tensor, (name, value, scale) = self._tensor(update.name), update
        if value.shape != self.shapes[tensor]:
            raise MergeError(
                f"the adapter's {name} has shape {value.shape}, "
                f"and the base's has {self.shapes[tensor]}."
            )
        self._edit(
            tensor, lambda x: np.copyto(x, x + scale * value.read().astype(np.float32), "unsafe")
        )
