"""Writes the weights of a planned merge into a folder, one tensor at a time."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlxkernels import device
from mlxkernels.core.arrays import HostArray, missing
from mlxkernels.core.errors import MergeError
from mlxkernels.merging import arithmetic, tensors
from mlxkernels.merging.json_files import Json, sections, write_json
from mlxkernels.merging.plan import Plan
from mlxkernels.merging.shards import INDEX
from mlxkernels.merging.tensors import Entry


class Writer:
    def __init__(self, plan: Plan, requantize: bool) -> None:
        self._plan, base = plan, plan.layout.base
        packed = {name for name, weight in plan.weights.items() if weight.quantization}
        is_changed = bool(packed & plan.edits.keys())
        if requantize and not packed and not base.foreign_quantization:
            raise MergeError("the base is not quantized. Merge without --requantize.")
        # Another library's quantization stays unless the adapter changes what it packs.
        self.is_quantized = requantize or (bool(base.foreign_quantization) and not is_changed)
        dequantizes = bool(packed) and not self.is_quantized
        if (is_changed or dequantizes) and (reason := missing("mlx")):
            raise MergeError(
                f"a quantized base needs MLX, and {reason}. "
                "Install it, or merge into the unquantized model."
            )
        # Requantizing unpacks only the weights whose widths the adapter's shapes have confirmed.
        if dequantizes and base.doubt_about_schemes:
            raise MergeError(
                f"the base's quantization is uncertain: {base.doubt_about_schemes} "
                "You can merge with --requantize, or into the unquantized model."
            )
        self._overlap = 0.0  # the product of the stored update with the exact one
        self._energy = 0.0  # the product of the exact update with itself
        self.entries = {name: self._entries(name) for name in plan.weights}
        self.nbytes = sum(x.nbytes for parts in self.entries.values() for x in parts.values())

    @property
    def survived(self) -> float | None:
        return self._overlap / self._energy if self._energy else None

    def write_weights(self, folder: Path, advance: Callable[[int], None]) -> None:
        files: dict[str, str] = {}
        for path, metadata in self._plan.layout.base.shards.metadata.items():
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
        write_json(folder / INDEX, index)

    def config(self) -> Json:
        config = copy.deepcopy(self._plan.config)
        if not self.is_quantized:
            for section in sections(config):
                section.pop("quantization", None)
                section.pop("quantization_config", None)
        return config

    def _entries(self, name: str) -> dict[str, Entry]:
        weight, shape = self._plan.weights[name], self._plan.shapes[name]
        if weight.quantization and self.is_quantized:
            return arithmetic.quantized_entries(weight, shape)
        is_resized = shape != weight.entry.shape
        return {name: Entry.of(weight.entry.dtype, shape) if is_resized else weight.entry}

    def _write(self, name: str, output: BinaryIO) -> None:
        weight, edits = self._plan.weights[name], self._plan.edits.get(name, [])
        scheme = weight.quantization
        if not edits and (self.is_quantized or not scheme):
            for part in weight.parts.values():
                output.writelines(part.pieces())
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
            raise MergeError(
                f"the merged {name} is not finite in {dtype}. Check the adapter's scale."
            )
        if not (scheme and self.is_quantized):
            tensors.write(output, rounded)
            return
        del rounded
        is_resized = x.shape != weight.entry.shape
        x = x.mT if weight.in_blocks else x
        parts = arithmetic.quantized(x, weight, scheme)
        for piece in parts:
            tensors.write(output, piece)
        if not is_resized:
            self._compare(x, arithmetic.read_packed(weight), parts, name)

    def _read(self, name: str, dtype: np.dtype[np.generic]) -> HostArray:
        weight, shape = self._plan.weights[name], self._plan.shapes[name]
        if shape != weight.entry.shape:
            return np.zeros(shape, dtype)  # the adapter holds all of it
        if weight.quantization:
            x = arithmetic.dequantized(arithmetic.read_packed(weight), weight.quantization, dtype)
            return x.mT if weight.in_blocks else x
        (stored,) = weight.parts.values()
        return stored.read().astype(dtype, copy=False)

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
