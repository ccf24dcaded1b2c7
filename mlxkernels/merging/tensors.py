"""Safetensors files, one tensor at a time. The library checks them, but cannot stream."""

import json
import math
import operator
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from mlxkernels.core.arrays import HostArray
from mlxkernels.core.errors import MergeError

DTYPES = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "U32": np.dtype(np.uint32),
    "U8": np.dtype(np.uint8),
}
FLOATS = ("F64", "F32", "F16", "BF16")
_COPY_BYTES = 2**22


class Entry(NamedTuple):
    """A tensor in a header."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, dtype: str, shape: tuple[int, ...]) -> "Entry":
        return cls(dtype, shape, math.prod(shape) * DTYPES[dtype].itemsize)


class Stored(NamedTuple):
    entry: Entry
    path: Path
    start: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    def read(self) -> HostArray:
        x = np.empty(self.shape, DTYPES[self.entry.dtype])
        with self.path.open("rb") as file:
            file.seek(self.start)
            self._require(file.readinto(x.reshape(-1).view(np.uint8).data) == x.nbytes)
        return x

    def equals(self, other: "Stored") -> bool:
        return self.entry == other.entry and all(map(operator.eq, self.pieces(), other.pieces()))

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for left in range(self.entry.nbytes, 0, -_COPY_BYTES):
                piece = file.read(size := min(left, _COPY_BYTES))
                self._require(len(piece) == size)
                yield piece

    def _require(self, is_whole: bool) -> None:
        if not is_whole:
            raise MergeError(f"{self.path} was truncated while it was being read.")


def scan(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A file's tensors in the order in which they lie, and its metadata."""
    if not path.is_file():
        raise MergeError(f"{path} is missing. Download or copy it again.")
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except safetensors.SafetensorError as error:
        raise MergeError(
            f"{path} is truncated, or is no safetensors file ({error}). Download or copy it again."
        ) from None
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    for name, item in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
        start, stop = item["data_offsets"]
        entry = Entry(item["dtype"], tuple(item["shape"]), stop - start)
        tensors[name] = Stored(entry, path, 8 + size + start)
    return tensors, metadata


def write_header(
    output: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str]
) -> None:
    """The tensors' bytes must follow in this order."""
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name, (dtype, shape, nbytes) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + nbytes]}
        start += nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    output.write(len(text).to_bytes(8, "little") + text)


def write(output: BinaryIO, x: HostArray) -> None:
    output.write(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
