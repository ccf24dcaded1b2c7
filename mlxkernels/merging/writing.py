"""Writes a planned merge into a folder, one tensor at a time."""

import codecs
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlxkernels import device
from mlxkernels.core.arrays import HostArray
from mlxkernels.core.errors import MergeError
from mlxkernels.merging import arithmetic, folders, tensors
from mlxkernels.merging.checkpoint import INDEX, Checkpoint
from mlxkernels.merging.plan import Plan
from mlxkernels.merging.tensors import Entry

# Weights in any other form would be those from before the merge.
_WEIGHTS = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
    ".onnx",
    ".h5",
    ".msgpack",
    ".npz",
    ".index.json",
)
_TEMPLATES = "additional_chat_templates"
_TOKENIZER = (
    "tokenizer",
    "special_tokens_map",
    "added_tokens",
    "vocab",
    "merges",
    "chat_template",
    _TEMPLATES,
)


class Writer:
    def __init__(self, base: Checkpoint, plan: Plan, requantize: bool) -> None:
        self._base, self._plan, self._requantize = base, plan, requantize
        self._overlap = self._energy = (
            0.0  # of the stored update with the exact one, and of that with itself
        )
        self.entries = {name: self._entries(name) for name in plan.weights}
        self.nbytes = sum(x.nbytes for parts in self.entries.values() for x in parts.values())

    @property
    def survived(self) -> float | None:
        return self._overlap / self._energy if self._energy else None

    def write_weights(self, folder: Path, advance: Callable[[int], None]) -> None:
        files: dict[str, str] = {}
        for path, metadata in self._base.metadata.items():
            names = [name for name, weight in self._plan.weights.items() if weight.path == path]
            entries = {part: entry for name in names for part, entry in self.entries[name].items()}
            files |= dict.fromkeys(entries, path.name)
            with (folder / path.name).open("xb") as output:
                tensors.write_header(output, entries, metadata)
                for name in names:
                    self._write(name, output)
                    advance(sum(entry.nbytes for entry in self.entries[name].values()))
            device.empty_cache()
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": dict(sorted(files.items()))}
        folders.write_json(folder / INDEX, index)

    def write_others(self, folder: Path, adapter: Path) -> None:
        """The config, and the base's other files. A tokenizer saved with the adapter wins."""
        files = {path.name: path for path in self._base.folder.iterdir()}
        files |= {path.name: path for path in adapter.iterdir() if path.name.startswith(_TOKENIZER)}
        for name, path in files.items():
            if name == _TEMPLATES:
                shutil.copytree(path, folder / name)
            elif (
                not path.is_file() or name.startswith((".", "adapter_")) or name.endswith(_WEIGHTS)
            ):
                continue
            elif name.endswith(".json"):
                (folder / name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                shutil.copyfile(path, folder / name)
        dropped = () if self._requantize else ("quantization", "quantization_config")
        config = {key: value for key, value in self._plan.config.items() if key not in dropped}
        if isinstance(section := config.get("text_config"), dict):
            config["text_config"] = {
                key: value for key, value in section.items() if key not in dropped
            }
        folders.write_json(folder / "config.json", config)

    def _entries(self, name: str) -> dict[str, Entry]:
        weight, shape = self._plan.weights[name], self._plan.shapes[name]
        if weight.quantization and self._requantize:
            return arithmetic.quantized_entries(weight, shape)
        return {
            name: weight.entry
            if shape == weight.entry.shape
            else Entry.of(weight.entry.dtype, shape)
        }

    def _write(self, name: str, output: BinaryIO) -> None:
        weight, edits = self._plan.weights[name], self._plan.edits.get(name, [])
        scheme = weight.quantization
        if not edits and (self._requantize or not scheme):
            for part in weight.parts.values():
                part.copy_to(output)
            return
        dtype = tensors.DTYPES[weight.entry.dtype]
        # One edit rounds its float32 result once. Several, or a quantized base, need float32.
        x = self._read(
            name, np.dtype(np.float32) if edits and (scheme or len(edits) > 1) else dtype
        )
        with np.errstate(all="ignore"):
            for edit in edits:
                edit(x)
            rounded = x.astype(dtype, copy=False)
        if not arithmetic.is_finite(rounded):
            raise MergeError(f"the merged {name} is not finite in {dtype}.")
        if not (scheme and self._requantize):
            tensors.write(output, rounded)
            return
        del rounded
        parts = arithmetic.quantized(x, weight, scheme)
        for piece in parts:
            tensors.write(output, piece)
        if x.shape == weight.entry.shape:
            self._compare(x, [stored.read() for stored in weight.parts.values()], parts, name)

    def _read(self, name: str, dtype: np.dtype[np.generic]) -> HostArray:
        weight, shape = self._plan.weights[name], self._plan.shapes[name]
        if shape != weight.entry.shape:
            return np.zeros(shape, dtype)  # the adapter holds all of it
        parts = [part.read() for part in weight.parts.values()]
        if weight.quantization:
            return arithmetic.dequantized(parts, weight.quantization, dtype)
        return parts[0].astype(dtype, copy=False)

    def _compare(
        self, merged: HostArray, before: list[HostArray], after: list[HostArray], name: str
    ) -> None:
        scheme, flat = self._plan.weights[name].quantization, merged.reshape(-1, merged.shape[-1])
        assert scheme is not None
        for rows in arithmetic.slabs(flat):
            old, new = (
                arithmetic.dequantized(
                    [x.reshape(len(flat), -1)[rows] for x in parts], scheme, flat.dtype
                )
                for parts in (before, after)
            )
            update = flat[rows] - old
            self._overlap += float(np.vdot(new - old, update))
            self._energy += float(np.vdot(update, update))
