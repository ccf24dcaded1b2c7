"""Where a weight that an adapter names lies in the base, and which way round.

transformers and mlx-lm split, stack and transpose projections and experts differently. Here every
weight is a matrix [out, in] for each expert, composed from blocks of rows of the base's tensors.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from mlxkernels.core.arrays import HostArray
from mlxkernels.core.errors import MergeError
from mlxkernels.merging import names
from mlxkernels.merging.checkpoint import Checkpoint

_FUSED = {"gate_up_proj": ("gate_proj", "up_proj")}
_FUSED_IN_KIMI_K3 = {"qkv_proj": ("q_proj", "k_proj", "v_proj")}
# transformers holds these families' experts as [E, in, out].
_TRANSPOSED_EXPERTS = {"aria_text", "ergo", "gpt_oss", "llama4_text", "openai_privacy_filter"}
# These modules are transformers' Conv1D, which holds [in, out], in GPT-2 and its relatives.
_CONV1D = re.compile(r"(?P<layer>.*\.\d+\.).*\b(c_attn|q_attn|c_proj|c_fc)")
_ONLY_IN_MLX_LM = re.compile(r"\.(switch_mlp|embed_q)\.|\.experts\.(gate|up)_proj\.weight")


class Block(NamedTuple):
    """Rows of a matrix, or of its transpose, in one of the base's tensors."""

    tensor: str
    expert: int | None
    first: int
    rows: int
    columns: int
    transposed: bool = False
    step: int = 1  # from one of its rows to the next, in the base
    place: slice | None = None  # its rows in the weight, if it does not follow the block before

    def of(self, x: HostArray) -> HostArray:
        """Returns a view. A convolution's axes after the first become one."""
        matrix = x.reshape(len(x), -1) if self.expert is None else x[self.expert]
        return (matrix.T if self.transposed else matrix)[self.first :: self.step][: self.rows]


Matrix = list[Block]  # one below the other


def transposed(block: Block) -> Block:
    """The transpose of a block that is a whole matrix."""
    return block._replace(rows=block.columns, columns=block.rows, transposed=not block.transposed)


def shape_of(matrix: Matrix) -> tuple[int, int]:
    return sum(block.rows for block in matrix), matrix[0].columns


class Layout:
    def __init__(self, base: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.base, self.shapes, self.model_type = base, shapes, str(base.config.get("model_type"))
        self.families, self.spelled = names.families(base.config), names.speller(base.config)
        self._fused = _FUSED | (_FUSED_IN_KIMI_K3 if self.model_type == "kimi_k3" else {})
        self._names: dict[str, list[str]] = {}
        # For each layer with a c_attn, whether it is [in, out]. It has more outputs than inputs.
        self._conv1d_layers: dict[str, bool] = {}
        for name, shape in shapes.items():
            spelled = self.spelled(name)
            self._names.setdefault(spelled, []).append(name)
            found = _CONV1D.fullmatch(spelled)
            if found and spelled.endswith("c_attn") and len(shape) == 2:
                self._conv1d_layers[found["layer"]] = shape[0] < shape[1]
        # transformers leaves the setting out where it is the default, and in a vision model it
        # follows the outer config. A base without a head is therefore tied unless that denies it.
        may_be_tied = base.config.get("tie_word_embeddings") in (None, True)
        lacks_head = "lm_head" not in self._names
        self.is_tied = bool(base.setting("tie_word_embeddings")) or (lacks_head and may_be_tied)

    def alias(self, spelled: str, tensor: str) -> None:
        self._names[spelled] = [tensor]

    def tensor(self, name: str) -> str | None:
        """The base's name for a tensor that it holds whole."""
        found = [name] if name in self.shapes else self._names.get(self.spelled(name), [])
        if len(found) > 1:
            raise MergeError(
                f"{name} could be {' or '.join(found)}. "
                "Merge with the library that trained the adapter."
            )
        return found[0] if found else None

    def matrices(self, name: str) -> list[Matrix]:
        """One, or one for each expert. None of them if the base has no such weight."""
        if found := self._across_experts(name):
            return found
        module, _, last = self.spelled(name).rpartition(".")
        for fused, parts in self._fused.items():
            if last == fused and all(
                each := [self._across_experts(f"{module}.{part}") for part in parts]
            ):
                return [self._joined(one) for one in zip(*each, strict=False)]
            if last in parts and (whole := self._across_experts(f"{module}.{fused}")):
                return [[self._part(block, parts.index(last), len(parts))] for (block,) in whole]
        if last == "kv_b_proj":  # mlx-lm splits latent attention's projection by head
            keys, values = (self._whole(f"{module}.{part}") for part in ("embed_q", "unembed_out"))
            pairs = zip(keys, values, strict=False)
            return [[block for (k,), (v,) in pairs for block in (transposed(k), v)]] if keys else []
        return []

    def convolution(self, name: str) -> list[Matrix]:
        """A convolution's weight as one matrix, with a row for each output channel."""
        if (tensor := self.tensor(name)) is None:
            return []
        rows, *others = self.shapes[tensor]
        return [[Block(tensor, None, 0, rows, math.prod(others))]]

    def _joined(self, parts: tuple[Matrix, ...]) -> Matrix:
        blocks = [block for matrix in parts for block in matrix]
        if "gpt_oss" not in self.families:
            return blocks
        # Its gate and up projections take turns, row by row.
        return [block._replace(place=slice(i, None, len(blocks))) for i, block in enumerate(blocks)]

    def _part(self, whole: Block, index: int, count: int) -> Block:
        rows = whole.rows // count
        if "gpt_oss" in self.families:
            return whole._replace(first=index, rows=rows, step=count)
        return whole._replace(first=rows * index, rows=rows)

    def _whole(self, name: str) -> list[Matrix]:
        if (tensor := self.tensor(name)) is None or len(shape := self.shapes[tensor]) not in (2, 3):
            return []
        experts: list[int | None] = [None] if len(shape) == 2 else list(range(shape[0]))
        blocks = [Block(tensor, expert, 0, shape[-2], shape[-1]) for expert in experts]
        is_transposed = self.is_stored_transposed(tensor)
        return [[transposed(block) if is_transposed else block] for block in blocks]

    def _across_experts(self, name: str) -> list[Matrix]:
        if found := self._whole(name):
            return found
        if not (parts := re.fullmatch(r"(.*\.experts)(?:\.(\d+))?(\.\w+)", self.spelled(name))):
            return []
        if parts[2] is not None:
            return self._whole(parts[1] + parts[3])[int(parts[2]) :][:1]
        while one := self._whole(f"{parts[1]}.{len(found)}{parts[3]}"):
            found += one
        return found

    def is_stored_transposed(self, tensor: str) -> bool:
        """Whether the base holds it as [in, out]. Its own shape is never the evidence."""
        spelled, axes = self.spelled(tensor), len(self.shapes[tensor])
        if axes == 2 and (found := _CONV1D.fullmatch(spelled)):
            return self._conv1d_layers.get(found["layer"], self.model_type == "clvp")
        module = spelled.rpartition(".")[0]
        if axes != 3 or not module.endswith(".experts"):
            return False
        gate_up, down = (self.tensor(f"{module}.{end}") for end in ("gate_up_proj", "down_proj"))
        if gate_up and down:  # [E, D, 2 H] and [E, H, D] cannot also be [E, 2 H, D] and [E, D, H]
            hidden, width = self.shapes[down][-2:]
            return self.shapes[gate_up][1:] == (width, 2 * hidden)
        return self.has_transposed_experts and not tensor.endswith(".weight")

    @property
    def has_transposed_experts(self) -> bool:
        """Whether transformers' module holds them as [E, in, out], however the base stores them."""
        return bool(self.families & _TRANSPOSED_EXPERTS)

    def is_beside_c_attn(self, name: str) -> bool:
        """Whether this is a module of GPT-2's kind, in a layer whose orientation is known."""
        found = _CONV1D.fullmatch(self.spelled(name))
        return found is not None and found["layer"] in self._conv1d_layers

    def is_transposed_in_transformers(self, name: str, axes: int) -> bool:
        if axes == 3:
            return self.has_transposed_experts and ".experts." in name
        if axes != 2 or not (tensor := self.tensor(name)):
            return False
        is_conv1d = self.model_type == "gpt2" and self.is_beside_c_attn(name)
        return is_conv1d or self.is_stored_transposed(tensor)

    def has_channels_last(self, name: str, in_torch: tuple[int, ...]) -> bool:
        """Whether the base holds this convolution as MLX does, and not in the shape `in_torch`."""
        if (tensor := self.tensor(name)) is None:
            return False
        shape, in_mlx = self.shapes[tensor], (in_torch[0], *in_torch[2:], in_torch[1])
        if shape not in (in_torch, in_mlx):
            raise MergeError(
                f"the adapter's {name} has shape {in_torch}, and the base's has {shape}. "
                "Check that this is the model that the adapter was trained on."
            )
        return shape == in_mlx and (shape != in_torch or self.base.is_saved_by_mlx)

    def advice(self) -> str:
        """What to do about a weight of the adapter's that the base lacks, or holds otherwise."""
        if self.base.foreign_quantization:
            return (
                f"The base is quantized with {self.base.foreign_quantization}, and such weights "
                "cannot be changed. Merge into the unquantized model instead."
            )
        check = "Check that this is the model that the adapter was trained on."
        if self.is_for_mlx_only:
            return f"{check} If it is, merge into the original: mlx-lm renames and drops weights."
        return (
            f"{check} If it is, load it in transformers with the class that was trained, such as "
            "AutoModelForSequenceClassification for a classifier, save it with "
            "save_pretrained(folder, save_original_format=False), and merge into that folder. "
            "Failing that, merge with the library that trained the adapter."
        )

    @functools.cached_property
    def is_converted(self) -> bool:
        """Whether mlx-lm has rewritten this hybrid, which shows in its depthwise convolutions."""
        return any(
            re.search(r"conv1d|conv\.conv", name) and len(shape) == 3 and shape[1] > shape[2] == 1
            for name, shape in self.shapes.items()
        )

    @functools.cached_property
    def is_rewritten(self) -> bool:
        """Whether mlx-lm has reshaped, split or stacked any of its weights."""
        return self.is_converted or any(map(_ONLY_IN_MLX_LM.search, self.shapes))

    @functools.cached_property
    def is_for_mlx_only(self) -> bool:
        """Whether it has names or shapes that transformers does not know."""
        if self.is_rewritten:
            return True
        # mlx-lm puts a prefix before the text model of a vision model, and before GPT-2.
        prefixes = ("language_model.", "model.h.")
        return self.base.is_saved_by_mlx and any(name.startswith(prefixes) for name in self.shapes)
