"""Matches every tensor of an adapter with the base, before anything is written."""

import copy
import functools
from collections.abc import Callable, Sequence

import numpy as np

from mlxkernels.core.arrays import HostArray
from mlxkernels.core.errors import MergeError
from mlxkernels.merging import arithmetic, conversions, shared_embedding, tensors, tying
from mlxkernels.merging.checkpoint import Checkpoint
from mlxkernels.merging.conversions import Conversion
from mlxkernels.merging.json_files import sections, setting
from mlxkernels.merging.layout import Block, Layout, Matrix, shape_of, transposed
from mlxkernels.merging.names import is_embedding
from mlxkernels.merging.updates import Adapter, Added, Factors, LowRank, Rows, Whole

_LOGITS_BIAS = "final_logits_bias"  # of BART and its relatives
_PER_LAYER = "embed_tokens_per_layer"  # Gemma 4's second embedding

Edit = Callable[[HostArray], None]  # changes one of the base's tensors in place


def _squeezed(shape: Sequence[int]) -> list[int]:
    """The libraries put a depthwise convolution's axis of one in different places."""
    return [size for size in shape if size != 1]


class Plan:
    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self.weights, self.config = dict(base.weights), copy.deepcopy(base.config)
        self.shapes = {name: weight.entry.shape for name, weight in self.weights.items()}
        self.edits: dict[str, list[Edit]] = {}
        self.notes = [*base.shards.notes, *adapter.notes]
        self._is_mlx, self.layout = adapter.is_mlx, Layout(base, self.shapes)
        # Experts that lie in many tensors share one pair of factors.
        self._load = functools.lru_cache(maxsize=2)(lambda load: load())
        settle = shared_embedding.settle if shared_embedding.is_in(self.layout) else tying.settle
        ends = settle(self.layout, adapter)
        self._tied, self.is_untied = ends.tensors, ends.is_parted
        if ends.is_parted:
            self._untie(ends.new_head)
        for whole in [*ends.shared_values, *adapter.whole]:
            self._replace(whole)
        self._resize_vocabulary()
        for update in adapter.others(self.layout):
            if isinstance(update, LowRank):
                self._add_low_rank(update)
            elif isinstance(update, Rows):
                self._set_rows(update)
                if ends.head_for_tokens and self._is_by_token(update.name):
                    self._set_rows(update._replace(name=ends.head_for_tokens))
            else:
                self._add(update)

    def _untie(self, new_head: tuple[str, str] | None) -> None:
        for section in sections(self.config):  # where it is absent, a library may default to tied
            section["tie_word_embeddings"] = False
        self.notes.append(
            "The adapter trained the head apart from the embedding, so they are untied."
        )
        if new_head is None:
            return
        embedding, head = new_head
        weight = self.weights[embedding]
        stems = embedding.removesuffix("weight"), head.removesuffix("weight")
        self.weights[head] = weight._replace(
            parts={name.replace(*stems): x for name, x in weight.parts.items()}
        )
        self.shapes[head] = self.shapes[embedding]
        if weight.quantization and (schemes := self.config.get("quantization")):
            schemes[head.removesuffix(".weight")] = weight.quantization._asdict()
        if self.layout.is_converted:
            self._convert_copied_head(head)

    def _convert_copied_head(self, head: str) -> None:
        """mlx-lm may have folded a constant into the embedding, where a head needs another."""
        as_embedding, as_head = (
            conversions.to_mlx_lm(self.layout.base, name) for name in ("embed_tokens", "lm_head")
        )
        if as_embedding != as_head:
            self._edit(head, lambda x: np.copyto(x, as_head(as_embedding.inverse()(x)), "unsafe"))

    def _is_by_token(self, name: str) -> bool:
        spelled = self.layout.spelled(name)
        return is_embedding(spelled) or spelled in ("lm_head", "lm_head.bias")

    def _has_a_row_for_each_token(self, name: str) -> bool:
        return self._is_by_token(name) or self.layout.spelled(name) == _PER_LAYER

    @property
    def vocabulary_size(self) -> int | None:
        """The rows of the merged embedding, which a vision model's config often leaves out."""
        embedding = self.layout.tensor("embed_tokens.weight")
        size = self.shapes[embedding][0] if embedding else setting(self.config, "vocab_size")
        return size if isinstance(size, int) else None

    def _set_size(self, key: str, size: int) -> None:
        """The language model's section needs it even if the base left it to a default."""
        language_model, *outer = sections(self.config)
        language_model[key] = size
        for section in outer:
            if key in section:
                section[key] = size

    def _edit(self, tensor: str, edit: Edit) -> None:
        if (dtype := self.weights[tensor].entry.dtype) not in tensors.FLOATS:
            raise MergeError(
                f"the base's {tensor} has dtype {dtype}, which cannot be changed. "
                "Merge into the unquantized model instead."
            )
        for name in self._tied if tensor in self._tied else [tensor]:
            self.edits.setdefault(name, []).append(edit)

    def _conversion(self, name: str) -> Conversion:
        """From the adapter's conventions to the base's."""
        if self._is_mlx == self.layout.is_converted:
            return Conversion()
        spelled = self.layout.spelled(name)
        if spelled == "lm_head" and self.layout.is_tied:  # it is stored as the embedding is
            spelled = "embed_tokens"
        conversion = conversions.to_mlx_lm(self.layout.base, spelled)
        return conversion.inverse() if self._is_mlx else conversion

    def _unmatched(self, name: str) -> MergeError:
        return MergeError(f"the adapter's {name} has no match in the base. {self.layout.advice()}")

    def _misshapen(self, name: str, ours: Sequence[int], theirs: Sequence[int]) -> MergeError:
        advice = self.layout.advice()
        if self._is_by_token(name):
            advice = "If the vocabulary grew, the adapter must hold the grown embedding."
        return MergeError(
            f"the adapter's {name} has shape {ours}, and the base's has {theirs}. {advice}"
        )

    def _check(self, name: str, matrices: Sequence[Matrix], shape: Sequence[int]) -> None:
        """`shape` is [E, rows, columns]."""
        if not matrices:
            raise self._unmatched(name)
        for matrix in matrices:
            found = len(matrices), *shape_of(matrix)
            if found != tuple(shape) or any(block.columns != shape[2] for block in matrix):
                ours, theirs = (tuple(s[1:] if s[0] == 1 else s) for s in (shape, found))
                raise self._misshapen(name, ours, theirs)

    def _each_block(
        self, matrices: Sequence[Matrix], change: Callable[[HostArray, int, slice], None]
    ) -> None:
        """`change` gets a view of a block, its expert, and its rows in the adapter's tensor."""

        def edit(block: Block, expert: int, first: int, x: HostArray) -> None:
            change(block.of(x), expert, block.place or slice(first, first + block.rows))

        for expert, matrix in enumerate(matrices):
            first = 0
            for block in matrix:
                self._edit(block.tensor, functools.partial(edit, block, expert, first))
                first += block.rows

    def _replace(self, update: Whole) -> None:
        name, value, convert = update.name, update.value, self._conversion(update.name)
        layout, axes = self.layout, len(value.shape)
        is_transposed = not self._is_mlx and layout.is_transposed_in_transformers(name, axes)
        tensor = layout.tensor(name)
        if tensor is None or is_transposed != layout.is_stored_transposed(tensor):
            self._replace_blocks(update, is_transposed)
            return
        shape = self.shapes[tensor]
        is_convolution = axes > 2 and ".experts." not in layout.spelled(name)
        channels_last = (
            is_convolution and not self._is_mlx and layout.has_channels_last(name, value.shape)
        )
        if self._has_a_row_for_each_token(name) and shape[1:] == value.shape[1:]:
            self.shapes |= dict.fromkeys(
                self._tied if tensor in self._tied else [tensor], value.shape
            )
        elif not channels_last and _squeezed(shape) != _squeezed(value.shape):
            raise self._misshapen(name, value.shape, shape)

        def edit(x: HostArray) -> None:
            new = np.moveaxis(value.read(), 1, -1) if channels_last else value.read()
            np.copyto(x, convert(new).reshape(x.shape), "unsafe")

        self._edit(tensor, edit)

    def _replace_blocks(self, update: Whole, is_transposed: bool) -> None:
        """Replaces a weight that the base splits, fuses or transposes."""
        name, value, convert = update.name, update.value, self._conversion(update.name)
        experts, rows, columns = (1, 1, 1, *value.shape)[-3:]

        def change(block: HostArray, expert: int, part: slice) -> None:
            matrix = self._load(value.read).reshape(experts, rows, columns)[expert]
            block[:] = convert(matrix.T if is_transposed else matrix)[part]

        matrices = self.layout.matrices(name) if len(value.shape) in (2, 3) else []
        shape = (experts, columns, rows) if is_transposed else (experts, rows, columns)
        self._check(name, matrices, shape)
        self._each_block(matrices, change)

    def _resize_vocabulary(self) -> None:
        before = {name: weight.entry.shape for name, weight in self.weights.items()}
        for name in [name for name, shape in self.shapes.items() if shape != before[name]]:
            old, new = before[name][0], self.shapes[name][0]
            for other, shape in self.shapes.items():
                had_as_many = self._has_a_row_for_each_token(other) and before[other][0] == old
                if had_as_many and shape[0] != new:
                    raise MergeError(
                        f"the adapter gives {name} {new} tokens, but {other} has {shape[0]}. "
                        "The adapter must hold both: list them in modules_to_save when you train."
                    )
            is_per_layer = self.layout.spelled(name) == _PER_LAYER
            self._set_size("vocab_size_per_layer_input" if is_per_layer else "vocab_size", new)
            if self.shapes.get(_LOGITS_BIAS) == (1, old):
                self._resize_logits_bias(new)

    def _resize_logits_bias(self, size: int) -> None:
        """It is no parameter, so no adapter holds it. transformers pads it with zeros."""
        (stored,) = self.weights[_LOGITS_BIAS].parts.values()
        self.shapes[_LOGITS_BIAS], kept = (1, size), min(size, stored.shape[1])
        self._edit(_LOGITS_BIAS, lambda x: np.copyto(x[:, :kept], stored.read()[:, :kept]))

    def _add_low_rank(self, update: LowRank) -> None:
        convert = self._conversion(update.name)
        find = self.layout.convolution if update.is_convolution else self.layout.matrices
        matrices = find(update.name)
        if update.transposed and all(len(matrix) == 1 for matrix in matrices):
            matrices = [[transposed(block)] for (block,) in matrices]
        self._check(update.name, matrices, update.shape)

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
            raise self._unmatched(name)
        return tensor

    def _set_rows(self, update: Rows) -> None:
        tensor, (name, indices, value) = self._tensor(update.name), update
        rows, *columns = self.shapes[tensor]
        if value.shape != (len(indices), *columns) or not all(0 <= i < rows for i in indices):
            raise MergeError(
                f"the trained tokens of {name} do not fit its shape, {self.shapes[tensor]}. "
                "If the vocabulary grew, save the adapter with save_embedding_layers=True."
            )
        convert = self._conversion(name)
        self._edit(tensor, lambda x: x.__setitem__(indices, convert(value.read())))

    def _add(self, update: Added) -> None:
        tensor, (name, value, scale) = self._tensor(update.name), update
        if value.shape != self.shapes[tensor]:
            raise self._misshapen(name, value.shape, self.shapes[tensor])
        self._edit(
            tensor, lambda x: np.copyto(x, x + scale * value.read().astype(np.float32), "unsafe")
        )
