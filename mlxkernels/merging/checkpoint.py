"""The base model's config and weights."""

from pathlib import Path
from typing import Any, NamedTuple

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import schemes, tensors
from mlxkernels.merging.json_files import read_json, setting
from mlxkernels.merging.schemes import MXFP4, Quantization
from mlxkernels.merging.shards import Shards
from mlxkernels.merging.tensors import Entry, Stored


class Weight(NamedTuple):
    """A tensor as the model sees it, which a quantized checkpoint stores in two or three."""

    entry: Entry
    parts: dict[str, Stored]  # by name: the weight, and any scales and biases
    quantization: Quantization | None = None
    # gpt-oss packs [E, out, in] as bytes [E, out, in / 32, 16], and its model holds [E, in, out].
    in_blocks: bool = False

    @property
    def path(self) -> Path:
        return next(iter(self.parts.values())).path


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, read_json(folder / "config.json")
        self.shards = Shards(folder)
        stored = self.shards.stored
        self.weights = {name: Weight(x.entry, {name: x}) for name, x in stored.items()}
        self.is_saved_by_mlx = any(x.get("format") == "mlx" for x in self.shards.metadata.values())
        for key, kind in [("tie_word_embeddings", bool | int), ("quantization", dict)]:
            if not isinstance(value := self.setting(key), kind | None):
                expected = "an object" if kind is dict else "true or false"
                raise MergeError(f"the base's {key} is {value!r}; expected {expected}.")
        # Another library's scheme. Its tensors are copied, and only MXFP4 can also be changed.
        self.foreign_quantization: str | None = None
        scaled = [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]
        quantized, self.doubt_about_schemes = schemes.of_modules(folder, self.config, scaled)
        for module, own in quantized.items():
            self._group_quantized(module, own)
        is_mlx = self.config.get("quantization") is not None or bool(quantized)
        if not is_mlx and (scheme := self.setting("quantization_config")):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else None
            self.foreign_quantization = str(method or "an unnamed method")
            for name in stored:
                if method == "mxfp4" and name.endswith("_blocks"):
                    self._group_blocks(name.removesuffix("_blocks"))

    def setting(self, name: str) -> Any:
        return setting(self.config, name)

    def _group_quantized(self, module: str, scheme: Quantization) -> None:
        stored, is_affine = self.shards.stored, scheme.mode == "affine"
        ends = ("weight", "scales", "biases") if is_affine else ("weight", "scales")
        parts = {name: stored[name] for end in ends if (name := f"{module}.{end}") in stored}
        packed, *others = parts.values()
        scales = stored[f"{module}.scales"]
        if (
            len(parts) != len(ends)
            or f"{module}.global_scale" in stored
            or packed.entry.dtype != "U32"
            or len(packed.shape) < 2
            or any(x.entry.dtype not in (tensors.FLOATS if is_affine else ("U8",)) for x in others)
            or any(x.shape != scales.shape for x in others)
            or scales.shape[:-1] != packed.shape[:-1]
            or packed.shape[-1] * 32 != scales.shape[-1] * scheme.group_size * scheme.bits
        ):
            raise MergeError(
                f"{module} is not stored as the config's {scheme} says. "
                "Merge into the unquantized model instead."
            )
        shape = (*packed.shape[:-1], scales.shape[-1] * scheme.group_size)
        entry = Entry.of(scales.entry.dtype if is_affine else "BF16", shape)
        self._group(f"{module}.weight", Weight(entry, parts, scheme))

    def _group_blocks(self, name: str) -> None:
        blocks, scales = (self.shards.stored.get(f"{name}_{end}") for end in ("blocks", "scales"))
        if (
            blocks is None
            or scales is None
            or len(scales.shape) != 3
            or blocks.shape != (*scales.shape, 16)
            or {blocks.entry.dtype, scales.entry.dtype} != {"U8"}
        ):
            raise MergeError(
                f"{name} is not stored as MXFP4's blocks and scales. "
                "Merge into the unquantized model instead."
            )
        experts, rows, groups = scales.shape
        entry = Entry.of("BF16", (experts, groups * MXFP4.group_size, rows))
        parts = {f"{name}_blocks": blocks, f"{name}_scales": scales}
        self._group(name, Weight(entry, parts, MXFP4, in_blocks=True))

    def _group(self, name: str, weight: Weight) -> None:
        self.weights[name] = weight
        for part in weight.parts.keys() - {name}:
            del self.weights[part]
