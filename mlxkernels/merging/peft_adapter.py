"""Reads an adapter that PEFT trained."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mlxkernels.core.arrays import HostArray
from mlxkernels.core.errors import MergeError
from mlxkernels.merging import orientation
from mlxkernels.merging.layout import Layout
from mlxkernels.merging.names import is_embedding
from mlxkernels.merging.reading import MATHEMATICAL, Parts, grouped, misfit, number, require_parts
from mlxkernels.merging.updates import Adapter, Added, Factors, LowRank, Rows, Training, Whole

# PEFT options that are applied here, or that do not bear on the merged weights.
_KNOWN = """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_bias lora_dropout megatron_core modules_to_save
    monteclora_config velora_config peft_type peft_version
    qalora_group_size r rank_pattern revision runtime_config target_modules
    target_parameters task_type trainable_token_indices use_dora use_rslora
"""
# The other initialisations rewrite the base.
_HARMLESS_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# These serve only in training, and the last is the frozen twin of a module that was saved whole.
_UNUSED = re.compile(r"\.(lora_monteclora_sampler|lora_velora_\w+|original_module)\b")
_INSTEAD = "Merge it with PEFT's merge_and_unload."
_TOKENS = "token_adapter.trainable_tokens_delta"
_PART = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?"
    r"|token_adapter\.trainable_tokens_delta)"
)


def read(config: dict[str, Any], stored: Parts) -> Adapter:
    return _Peft(config, stored).adapter()


class _Layer(NamedTuple):
    key: str  # what PEFT's patterns are matched against
    name: str  # of the weight
    parts: Parts


class _Peft:
    def __init__(self, config: dict[str, Any], stored: Parts) -> None:
        self.config = config
        named = {name.removeprefix("base_model.model."): x for name, x in stored.items()}
        used = {name: x for name, x in named.items() if not _UNUSED.search(name)}
        self.modules, self.whole = grouped(used, _PART)
        self.with_tokens = [name for name, parts in self.modules.items() if _TOKENS in parts]

    def option(self, name: str, kind: type) -> Any:
        if not isinstance(value := self.config.get(name) or kind(), kind):
            raise MergeError(f"the adapter's {name} is {value!r}; expected a {kind.__name__}.")
        return value

    def adapter(self) -> Adapter:
        if (kind := self.config.get("peft_type", "LORA")) != "LORA":
            raise MergeError(f"the adapter's peft_type is {kind!r}; expected 'LORA'. {_INSTEAD}")
        start = self.config.get("init_lora_weights")
        if (start.lower() if isinstance(start, str) else start) not in _HARMLESS_STARTS:
            raise MergeError(
                f"the adapter's init_lora_weights={start!r} changes the base's weights. "
                "Have PEFT save it as a plain LoRA first, with the argument "
                "path_initial_model_for_weight_conversion."
            )
        unknown = [
            name for name, value in self.config.items() if value and name not in _KNOWN.split()
        ]
        for name in filter(MATHEMATICAL.search, unknown):
            raise MergeError(
                f"the adapter's option {name} is unknown, and may change the mathematics. "
                f"{_INSTEAD}"
            )
        copies = self.option("modules_to_save", list)
        whole = [
            Whole(
                re.sub(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)", "", name),
                x,
                any(f"{m}." in name for m in copies),
            )
            for name, x in self.whole.items()
        ]
        notes = [
            f"The adapter's config has an extra key, {name}, which was ignored." for name in unknown
        ]
        return Adapter(
            False, whole, lambda layout: list(self.updates(layout)), notes, self.training()
        )

    def training(self) -> Training:
        asks_for_tying = self.option("ensure_weight_tying", bool)
        copies = {str(name).rpartition(".")[2] for name in self.option("modules_to_save", list)}
        model_class = self.option("auto_mapping", dict).get("base_model_class")
        return Training(
            with_factors=[name for name in self.modules if name not in self.with_tokens],
            with_tokens=[name for name in self.with_tokens if self.token_owner(name) == name],
            repeating=self.repeating_heads(),
            task=str(self.config.get("task_type") or model_class or ""),
            # PEFT passes over that request for an embedding of another name, such as Mamba's.
            ties_copies=asks_for_tying and bool(copies & {"embed_tokens", "lm_head"}),
        )

    def updates(self, layout: Layout) -> Iterator[LowRank | Rows | Added]:
        layers = []
        # One tied weight must take the update of both its ends only once.
        skipped = self.repeating_heads() if layout.is_tied else []
        for wrapper, parts in self.modules.items():
            module = wrapper.replace(".base_layer", "")
            if value := parts.get(_TOKENS):
                yield Rows(f"{module}.weight", self.token_indices(wrapper), value)
            elif parameters := self.parameters(module, layout):
                name = f"{module}.{self.wrapped(wrapper, module, parameters, layout)}"
                layers.append(_Layer(name, name, parts))
            elif module not in skipped:
                layers.append(_Layer(module, f"{module}.weight", parts))
        flipped = self.flipped(layers, layout)
        for layer in layers:
            yield from self.layer(layer, layer.name in flipped, layout)

    def wrapped(self, wrapper: str, module: str, parameters: list[str], layout: Layout) -> str:
        """PEFT wraps a module once for each parameter, and the first ends up innermost."""
        wrappers = [name for name in self.modules if name.replace(".base_layer", "") == module]
        depth = wrapper.count(".base_layer")
        if len(parameters) != len(wrappers) or depth >= len(parameters):
            raise MergeError(
                f"the {len(wrappers)} adapters on {module} do not match the base's "
                f"{', '.join(parameters)}. {layout.advice()}"
            )
        return parameters[-1 - depth]

    def flipped(self, layers: list[_Layer], layout: Layout) -> set[str]:
        """The weights whose B A is the transpose of the layout's matrix."""
        names, stacks = set(), {}
        for key, name, parts in layers:
            a, b, count = parts.get("lora_A"), parts.get("lora_B"), len(layout.matrices(name))
            if "lora_embedding_A" in parts:
                names.add(name)
            elif not (a and b and count and len(a.shape) == len(b.shape) == 2):
                continue  # `layer` and the plan say what is wrong, if anything is
            elif count > 1:
                stacks[name] = b.shape[0], a.shape[1]
            elif key == name:  # for one of `target_parameters`, B A lies as the parameter does
                names |= {name} if layout.is_transposed_in_transformers(name, 2) else set()
            elif orientation.is_dense_flipped(name, (b.shape[0], a.shape[1]), self.config, layout):
                names.add(name)
        return names | orientation.flipped_experts(stacks, self.config, layout)

    def repeating_heads(self) -> list[str]:
        """The modules that `ensure_weight_tying` gave the factors of an embedding."""
        embeddings = [name for name, parts in self.modules.items() if "lora_embedding_A" in parts]
        return [
            head
            for head in self.modules
            if any(self.repeats(head, embedding) for embedding in embeddings)
        ]

    def repeats(self, head: str, embedding: str) -> bool:
        """In a 16-bit model the two may drift apart, and each has its own scale and norms."""
        for ours, theirs in [("lora_A", "lora_embedding_B"), ("lora_B", "lora_embedding_A")]:
            x, y = self.modules[head].get(ours), self.modules[embedding].get(theirs)
            if x is None or y is None or x.shape != y.shape[::-1]:
                return False
            if not np.array_equal(x.read(), y.read().T):
                return False
        alphas = {self.for_module("alpha_pattern", "lora_alpha", key) for key in (head, embedding)}
        return len(alphas) == 1 and not self.option("use_dora", bool)

    def listed_tokens(self, module: str) -> object:
        indices = self.config.get("trainable_token_indices")
        if isinstance(indices, dict):
            return next((rows for name, rows in indices.items() if module.endswith(name)), None)
        return indices

    def token_owner(self, module: str) -> str:
        """PEFT may save an embedding's trained tokens again under the name of its tied head."""
        for embedding in filter(is_embedding, self.with_tokens):
            listed = self.listed_tokens(embedding)
            has_its_tokens = listed is not None and self.listed_tokens(module) in (None, listed)
            ours, theirs = (self.modules[name][_TOKENS] for name in (module, embedding))
            if has_its_tokens and ours.equals(theirs):
                return embedding
        return module

    def token_indices(self, module: str) -> list[int]:
        indices = self.listed_tokens(self.token_owner(module))
        if not isinstance(indices, list) or not all(isinstance(i, int) for i in indices):
            raise MergeError(f"the adapter's trainable_token_indices lists no tokens for {module}.")
        return indices

    def parameters(self, module: str, layout: Layout) -> list[str]:
        """A module's that `target_parameters` names, in the order that models define them."""
        targets = self.option("target_parameters", list)
        found = [
            end
            for end in {str(target).rpartition(".")[2] for target in targets}
            if any(f".{module}.{end}".endswith(f".{t}") for t in targets)
            and layout.matrices(f"{module}.{end}")
        ]
        if "gate_up_proj" in found:  # the module then has no parameter for either half
            found = [name for name in found if name not in ("gate_proj", "up_proj")]
        return sorted(found, key=lambda name: (name == "down_proj", name))

    def for_module(self, patterns: str, default: str, key: str) -> float:
        for pattern, value in self.option(patterns, dict).items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", key):
                    return number(patterns, value)
            except re.error as error:
                raise MergeError(
                    f"the adapter's {patterns} has a bad pattern, {pattern}: {error}."
                ) from None
        return number(default, self.config.get(default))

    def layer(self, layer: _Layer, is_flipped: bool, layout: Layout) -> Iterator[LowRank | Added]:
        key, name, parts = layer
        is_dora = self.option("use_dora", bool)
        stem = "lora_embedding_" if "lora_embedding_A" in parts else "lora_"
        names = [f"{stem}A", f"{stem}B"]
        if is_dora:
            names.append("lora_magnitude_vector")
        if self.option("lora_bias", bool):
            names.append("lora_B.bias")
        a, b, *rest = require_parts(key, parts, *names)
        norms = rest[:1] if is_dora else []
        rank = self.for_module("rank_pattern", "r", key)
        alpha = self.for_module("alpha_pattern", "lora_alpha", key)
        if min(len(a.shape), len(b.shape)) < 2 or rank < 1:
            raise misfit(key, parts, rank)
        is_convolution = len(a.shape) > 2
        matrices = layout.convolution(name) if is_convolution else layout.matrices(name)
        E, r, rows, columns = max(len(matrices), 1), int(rank), b.shape[0], math.prod(a.shape[1:])
        ranks = {a.shape[0], math.prod(b.shape[1:])}
        if matrices and (ranks != {E * rank} or any(math.prod(x.shape) != rows for x in norms)):
            raise misfit(key, parts, rank if E == 1 else f"{rank} for {E} experts")
        scale = alpha / (math.sqrt(rank) if self.option("use_rslora", bool) else rank)
        # A stack may lie in several blocks, so its factors are turned instead of the blocks.
        swapped = is_flipped and E > 1
        channels_last = is_convolution and layout.has_channels_last(name, (rows, *a.shape[1:]))

        def load() -> Factors:
            right: HostArray = np.moveaxis(a.read(), 1, -1) if channels_last else a.read()
            # A's rows run expert by expert, and B's columns rank by rank.
            right = right.reshape(E, r, columns)
            left = b.read().reshape(rows, r, E).transpose(2, 0, 1)
            pair = (left.mT, right.mT) if swapped else (right, left)
            return Factors(*pair, *(x.read().reshape(-1) for x in norms))

        shape = (E, columns, rows) if swapped else (E, rows, columns)
        yield LowRank(name, shape, load, scale, is_flipped and E == 1, is_convolution)
        if "lora_B.bias" in parts:
            yield Added(f"{key}.bias", rest[-1], scale)
