"""Where a tensor that an adapter names lies in the base.

transformers' modules, its files and mlx-lm's files name the same weight differently, and they split
or stack projections and experts differently. Names are reduced to one spelling, and the rest is
composed from blocks of rows.
"""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mlxkernels.core.arrays import HostArray
from mlxkernels.core.errors import MergeError
from mlxkernels.merging.checkpoint import Checkpoint

_EXPERT = r"(?P<experts>\.experts(\.\d+)?)"
_SPELLINGS = {
    r"^((language_model|model|backbone|transformer)\.)+|\.weight$": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.switch_mlp\.": ".experts.",
    r"\.forget_gate\.": ".",
    r"\.router\.layer$": ".router",
    r"_conv\.conv$": "_conv1d",
    r"\.mlp\.input_linear$": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear$": ".mlp.experts.down_proj",
    rf"{_EXPERT}\.w1$": r"\g<experts>.gate_proj",
    rf"{_EXPERT}\.(w3|fc1)$": r"\g<experts>.up_proj",
    rf"{_EXPERT}\.(w2|fc2)$": r"\g<experts>.down_proj",
}
_DENSE_GRANITE = {
    r"\.shared_mlp\.input_linear$": ".mlp.gate_up_proj",
    r"\.shared_mlp\.output_linear$": ".mlp.down_proj",
}
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj")}
_FUSED_IN_KIMI_K3 = {"qkv_proj": ("q_proj", "k_proj", "v_proj")}
# Their stacked experts are [E, in, out], and are never split.
STORED_TRANSPOSED = ("gpt_oss", "llama4", "llama4_text")
_EMBEDDING = re.compile(r"(embed_tokens|embeddings?|word_embeddings|embed_in|wte|wpe)(\.weight)?$")


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


class Block(NamedTuple):
    """Rows of a matrix, or of its transpose, in one of the base's tensors."""

    tensor: str
    expert: int | None
    first: int
    rows: int
    columns: int
    transposed: bool = False

    def of(self, x: HostArray) -> HostArray:
        """A view."""
        matrix = x if self.expert is None else x[self.expert]
        return (matrix.T if self.transposed else matrix)[self.first : self.first + self.rows]


Matrix = list[Block]  # one below the other


class Layout:
    def __init__(self, base: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._base, self.shapes, self.model_type = base, shapes, str(base.config.get("model_type"))
        is_dense = self.model_type == "granitemoehybrid" and not base.setting("num_local_experts")
        self._spellings = _SPELLINGS | (_DENSE_GRANITE if is_dense else {})
        self._fused = _FUSED | (_FUSED_IN_KIMI_K3 if self.model_type == "kimi_k3" else {})
        if self.model_type in STORED_TRANSPOSED:
            self._fused = {}
        self._names: dict[str, list[str]] = {}
        for name in shapes:
            self._names.setdefault(self.spelled(name), []).append(name)
        # transformers leaves the setting out of a config where it is the default.
        tied = base.setting("tie_word_embeddings")
        self.is_tied = "lm_head" not in self._names if tied is None else bool(tied)

    def alias(self, spelled: str, tensor: str) -> None:
        self._names[spelled] = [tensor]

    def spelled(self, name: str) -> str:
        for pattern, replacement in self._spellings.items():
            name = re.sub(pattern, replacement, name)
        return name

    def tensor(self, name: str) -> str | None:
        """The base's name for a tensor that it holds whole."""
        found = [name] if name in self.shapes else self._names.get(self.spelled(name), [])
        if len(found) > 1:
            raise MergeError(f"{name} could be {' or '.join(found)}.")
        return found[0] if found else None

    def matrices(self, name: str) -> list[Matrix]:
        """One, or one for each expert. None of them if the base has no such weight."""
        if found := self._across_experts(name):
            return found
        module, _, last = self.spelled(name).rpartition(".")
        for fused, parts in self._fused.items():
            if last == fused and all(
                each := [self._across_experts(f"{module}.{p}") for p in parts]
            ):
                return [
                    [block for matrix in one for block in matrix]
                    for one in zip(*each, strict=False)
                ]
            if last in parts and (whole := self._across_experts(f"{module}.{fused}")):
                size = whole[0][0].rows // len(parts)
                return [
                    [block._replace(first=size * parts.index(last), rows=size)]
                    for (block,) in whole
                ]
        if last == "kv_b_proj":  # mlx-lm splits latent attention's projection by head
            keys, values = (self._whole(f"{module}.{part}") for part in ("embed_q", "unembed_out"))
            pairs = zip(keys, values, strict=False)
            return [[block for (k,), (v,) in pairs for block in (transposed(k), v)]] if keys else []
        return []

    def _whole(self, name: str) -> list[Matrix]:
        if (tensor := self.tensor(name)) is None or len(shape := self.shapes[tensor]) not in (2, 3):
            return []
        experts: list[int | None] = [None] if len(shape) == 2 else list(range(shape[0]))
        return [[Block(tensor, expert, 0, shape[-2], shape[-1])] for expert in experts]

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

    @functools.cached_property
    def is_converted(self) -> bool:
        """Whether mlx-lm has rewritten this hybrid, which shows in its convolutions."""
        return any(
            "conv" in name and len(shape) == 3 and shape[2] == 1
            for name, shape in self.shapes.items()
        )

    def conversion(self, name: str) -> tuple[HostArray | float, float]:
        """The factor, for all rows or for each, and the shift that mlx-lm gives this weight."""
        name = self.spelled(name)
        if self.model_type.startswith(("qwen3_5", "qwen3_next")):
            return 1.0, float(
                bool(re.search(r"(^norm|(input|attention)_layernorm|\.[qk]_norm)$", name))
            )
        if self.model_type == "falcon_h1":
            return np.asarray(self._falcon_factor(name.rpartition(".")[2]), np.float32), 0.0
        return 1.0, 0.0

    def _falcon_factor(self, last: str) -> HostArray | float:
        def setting(key: str) -> HostArray:
            if (value := self._base.setting(key)) is None:
                raise MergeError(f"the base's config.json has no {key}.")
            return value

        if last == "in_proj":
            states = setting("mamba_n_groups") * setting("mamba_d_state")
            sizes = [setting("mamba_d_ssm")] * 2 + [states] * 2 + [setting("mamba_n_heads")]
            return (
                setting("ssm_in_multiplier") * np.repeat(setting("ssm_multipliers"), sizes)[:, None]
            )
        if last in ("gate_proj", "down_proj"):
            return setting("mlp_multipliers")[last == "down_proj"]
        keys = {"embed_tokens": "embedding", "lm_head": "lm_head", "out_proj": "ssm_out"}
        keys |= {"q_proj": "attention_in", "k_proj": "attention_in", "o_proj": "attention_out"}
        return setting(f"{keys[last]}_multiplier") if last in keys else 1.0


def transposed(block: Block) -> Block:
    """Of a block that is a whole matrix."""
    return block._replace(rows=block.columns, columns=block.rows, transposed=not block.transposed)
