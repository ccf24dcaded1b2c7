"""Reads an adapter that PEFT trained."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from mlxkernels.core.errors import MergeError
from mlxkernels.merging.layout import STORED_TRANSPOSED, Layout, is_embedding
from mlxkernels.merging.reading import MATHEMATICAL, Parts, grouped, misfit, number, require_parts
from mlxkernels.merging.updates import Adapter, Added, Factors, LowRank, Rows, Whole

# PEFT options that are applied here, or that do not bear on the merged weights.
_KNOWN = """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_bias lora_dropout megatron_core modules_to_save peft_type
    peft_version qalora_group_size r rank_pattern revision runtime_config target_modules
    target_parameters task_type trainable_token_indices use_dora use_rslora
"""
_HARMLESS_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # others rewrite the base
_PART = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?"
    r"|token_adapter\.trainable_tokens_delta)"
)


def read(config: dict[str, Any], stored: Parts) -> Adapter:
    return _Peft(config, stored).adapter()


class _Peft:
    def __init__(self, config: dict[str, Any], stored: Parts) -> None:
        self.config = config
        named = {name.removeprefix("base_model.model."): x for name, x in stored.items()}
        self.modules, self.whole = grouped(named, _PART)

    def option(self, name: str, kind: type) -> Any:
        if not isinstance(value := self.config.get(name) or kind(), kind):
            raise MergeError(f"the adapter's {name} is {value!r}; expected a {kind.__name__}.")
        return value

    def adapter(self) -> Adapter:
        if (kind := self.config.get("peft_type", "LORA")) != "LORA":
            raise MergeError(f"the adapter's peft_type is {kind}; only LORA can be merged.")
        if (start := self.config.get("init_lora_weights")) not in _HARMLESS_STARTS:
            raise MergeError(
                f"the adapter's init_lora_weights={start!r} changes the base's weights. "
                "Have PEFT save it as a plain LoRA first."
            )
        unknown = [
            name for name, value in self.config.items() if value and name not in _KNOWN.split()
        ]
        for name in filter(MATHEMATICAL.search, unknown):
            raise MergeError(
                f"the adapter's option {name} is unknown, and may change the mathematics."
            )
        copies = (
            [] if self.option("ensure_weight_tying", bool) else self.option("modules_to_save", list)
        )
        whole = [
            Whole(
                re.sub(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)", "", name),
                x,
                any(f"{m}." in name for m in copies),
            )
            for name, x in self.whole.items()
            if ".original_module." not in name  # the frozen twin of a module that was saved whole
        ]
        notes = [
            f"The adapter's config has an extra key, {name}, which was ignored." for name in unknown
        ]
        return Adapter(False, whole, lambda layout: list(self.updates(layout)), notes)

    def updates(self, layout: Layout) -> Iterator[LowRank | Rows | Added]:
        for wrapper, parts in self.modules.items():
            module = wrapper.replace(".base_layer", "")
            if value := parts.get("token_adapter.trainable_tokens_delta"):
                yield Rows(f"{module}.weight", self.token_indices(module), value)
            elif parameters := self.parameters(module, layout):
                # PEFT wraps a module once for each parameter, and the first ends up innermost.
                if len(parameters) != sum(
                    m.replace(".base_layer", "") == module for m in self.modules
                ):
                    raise MergeError(
                        f"the adapters on {module} do not match {', '.join(parameters)}."
                    )
                name = f"{module}.{parameters[-1 - wrapper.count('.base_layer')]}"
                yield from self.layer(name, name, parts, layout)
            elif not (self.config.get("ensure_weight_tying") and self.is_tied_copy(module, layout)):
                yield from self.layer(module, f"{module}.weight", parts, layout)

    def is_tied_copy(self, module: str, layout: Layout) -> bool:
        """The head's factors are then the embedding's, which must count once."""
        return (
            layout.is_tied
            and layout.spelled(module) == "lm_head"
            and any(map(is_embedding, self.modules))
        )

    def token_indices(self, module: str) -> list[int]:
        indices = self.config.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((rows for name, rows in indices.items() if module.endswith(name)), None)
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

    def layer(self, key: str, name: str, parts: Parts, layout: Layout) -> Iterator[LowRank | Added]:
        is_dora, is_lookup = self.option("use_dora", bool), "lora_embedding_A" in parts
        names = [f"lora_{'embedding_' * is_lookup}{x}" for x in "AB"] + [
            "lora_magnitude_vector"
        ] * is_dora
        a, b, *rest = require_parts(
            key, parts, *names, *["lora_B.bias"] * self.option("lora_bias", bool)
        )
        rank, alpha = (
            self.for_module("rank_pattern", "r", key),
            self.for_module("alpha_pattern", "lora_alpha", key),
        )
        if len(a.shape) != 2 or len(b.shape) != 2:
            raise MergeError(f"{key} has a convolution's adapter, which cannot be merged.")
        matrices, norms, r = layout.matrices(name), rest[:is_dora], int(rank)
        E, (rows, columns) = max(len(matrices), 1), (b.shape[0], a.shape[1])
        if matrices and (
            r < 1
            or {a.shape[0], b.shape[1]} != {E * rank}
            or any(x.shape != (rows,) for x in norms)
        ):
            raise misfit(key, parts, rank if E == 1 else f"{rank} for {E} experts")
        scale = alpha / (max(rank, 1) ** 0.5 if self.option("use_rslora", bool) else max(rank, 1))

        def load(swapped: bool) -> Factors:
            # A's rows run expert by expert, and B's columns rank by rank.
            left, right = (
                b.read().reshape(rows, r, E).transpose(2, 0, 1),
                a.read().reshape(E, r, columns),
            )
            return Factors(
                *((left.mT, right.mT) if swapped else (right, left)), *(x.read() for x in norms)
            )

        flipped = is_lookup or (
            bool(matrices) and self.is_flipped((rows, columns), matrices[0], E > 1, layout)
        )
        swapped = (
            flipped and E > 1
        )  # stacked experts may lie in several blocks, so the factors turn
        shape = (E, columns, rows) if swapped else (E, rows, columns)
        yield LowRank(
            name, shape, functools.partial(load, swapped), scale, is_dora, flipped and not swapped
        )
        if "lora_B.bias" in parts:
            yield Added(f"{key}.bias", rest[-1], scale)

    def is_flipped(
        self, shape: tuple[int, int], matrix: Any, stacked: bool, layout: Layout
    ) -> bool:
        """Whether B A is the transpose of the update. The shapes tell, unless they are square."""
        if shape[0] != shape[1]:
            allowed = stacked or self.option("fan_in_fan_out", bool)
            return allowed and shape == (matrix[0].columns, sum(block.rows for block in matrix))
        if not stacked:
            return self.option("fan_in_fan_out", bool)
        version = tuple(map(int, re.findall(r"\d+", str(self.config.get("peft_version")))[:2]))
        return version < (0, 19) or layout.model_type in STORED_TRANSPOSED
