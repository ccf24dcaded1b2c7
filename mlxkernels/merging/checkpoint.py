"""The base model's folder."""

from pathlib import Path
from typing import Any, NamedTuple

from mlxkernels.core.arrays import missing
from mlxkernels.core.errors import MergeError
from mlxkernels.merging import folders, tensors
from mlxkernels.merging.tensors import Entry, Stored

INDEX = "model.safetensors.index.json"


class Quantization(NamedTuple):
    """The keywords of `mx.quantize`."""

    group_size: int
    bits: int
    mode: str


class Weight(NamedTuple):
    """A tensor as the model sees it, which a quantized checkpoint stores in two or three."""

    entry: Entry
    parts: dict[str, Stored]  # by name: the weight, and any scales and biases
    quantization: Quantization | None = None

    @property
    def path(self) -> Path:
        return next(iter(self.parts.values())).path


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, folders.read_json(folder / "config.json")
        self.metadata: dict[Path, dict[str, str]] = {}  # of each shard
        stored = self._scan()
        self.weights = {name: Weight(x.entry, {name: x}) for name, x in stored.items()}
        if isinstance(self.config.get("quantization"), dict):
            self._group_quantized(stored)
        elif scheme := self.setting("quantization_config"):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
            raise MergeError(
                f"the base is quantized with {method}; only MLX's quantization can be read."
            )

    @property
    def sections(self) -> list[dict[str, Any]]:
        """A model with several modalities keeps the language model's settings apart."""
        return [x for x in (self.config.get("text_config"), self.config) if isinstance(x, dict)]

    def setting(self, name: str) -> Any:
        return next((section[name] for section in self.sections if name in section), None)

    def _scan(self) -> dict[str, Stored]:
        listed: Any = {}
        files = sorted(path.name for path in self.folder.glob("model*.safetensors"))
        if (index := self.folder / INDEX).exists():
            listed = folders.read_json(index).get("weight_map")
            if not isinstance(listed, dict):
                raise MergeError(f"{index} has no weight_map.")
            for file in listed.values():
                if (
                    not isinstance(file, str)
                    or Path(file).name != file
                    or not file.endswith(".safetensors")
                ):
                    raise MergeError(
                        f"{index} names the shard {file!r}; "
                        "expected a safetensors file in its own folder."
                    )
            files = sorted(set(listed.values()))
        if not files:
            raise MergeError(
                f"{self.folder} has no model*.safetensors. Pickled weights are never read."
            )
        stored: dict[str, Stored] = {}
        for path in (self.folder / file for file in files):
            found, self.metadata[path] = tensors.scan(path)
            for name in found.keys() & stored.keys():
                raise MergeError(f"{name} is in both {stored[name].path} and {path}.")
            stored |= found
        for name in listed.keys() - stored.keys():
            raise MergeError(f"{index} lists {name}, which no shard holds.")
        return stored

    def _group_quantized(self, stored: dict[str, Stored]) -> None:
        if reason := missing("mlx"):
            raise MergeError(f"a quantized base needs MLX, and {reason}.")
        default = self.config["quantization"]
        for module in (name.removesuffix(".scales") for name in stored if name.endswith(".scales")):
            names = [
                name
                for end in ("weight", "scales", "biases")
                if (name := f"{module}.{end}") in stored
            ]
            own = default[module] if isinstance(default.get(module), dict) else default
            scheme = Quantization(own.get("group_size"), own.get("bits"), own.get("mode", "affine"))
            packed, scales = stored[names[0]], stored[f"{module}.scales"]
            if (
                packed.entry.dtype != "U32"
                or f"{module}.global_scale" in stored
                or not all(isinstance(n, int) for n in scheme[:2])
                or len(packed.shape) < 2
                or packed.shape[-1] * 32 != scales.shape[-1] * scheme.group_size * scheme.bits
            ):
                raise MergeError(f"{module} is not stored as the config's {scheme} says.")
            dtype = scales.entry.dtype if scales.entry.dtype in tensors.FLOATS else "BF16"
            entry = Entry.of(dtype, (*packed.shape[:-1], scales.shape[-1] * scheme.group_size))
            self.weights[names[0]] = Weight(entry, {name: stored[name] for name in names}, scheme)
            for name in names[1:]:
                del self.weights[name]
