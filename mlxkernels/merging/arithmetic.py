"""The merge's arithmetic, a slab of rows at a time, on the best device that is there."""

import functools
import importlib.util
from collections.abc import Iterator, Sequence

import numpy as np

from mlxkernels import device
from mlxkernels.core.arrays import HostArray, Kind, cast, convert, missing, namespace, to_numpy
from mlxkernels.merging import tensors
from mlxkernels.merging.checkpoint import Weight
from mlxkernels.merging.schemes import Quantization
from mlxkernels.merging.updates import Factors
from mlxkernels.ops.merge_lora.api import merge_lora

_CPU_SLAB, _GPU_SLAB = 2**18, 2**24  # elements


@functools.cache
def library() -> Kind:
    """The one that has a GPU. On a CPU it is NumPy, whose BLAS is a tuned one."""
    if not missing("mlx") and device.current("mlx").platform != "cpu":
        return "mlx"
    has_plugin = importlib.util.find_spec("jax_plugins") is not None  # JAX is slow to import
    if has_plugin and not missing("jax") and device.current("jax").platform != "cpu":
        return "jax"
    return "numpy"


def slabs(x: HostArray) -> Iterator[slice]:
    step = max((_CPU_SLAB if library() == "numpy" else _GPU_SLAB) // max(x[:1].size, 1), 1)
    return (slice(start, start + step) for start in range(0, len(x), step))


def add_low_rank(weight: HostArray, factors: Factors, scale: float) -> None:
    """In place, on one matrix. `magnitudes` is [rows, 1]."""
    xp = namespace(library())

    def moved(x: HostArray) -> HostArray:
        return cast(xp, convert(x, library()), "float32")

    a = moved(factors.a)
    for rows in slabs(weight):
        total = merge_lora(moved(weight[rows]), a, moved(factors.b[rows]), scale)
        if factors.magnitudes is not None:
            total *= moved(factors.magnitudes[rows]) / xp.linalg.norm(total, axis=1, keepdims=True)
        weight[rows] = to_numpy(total)


def is_finite(x: HostArray) -> bool:
    """Whether no exponent is all ones. On the bits, since bfloat16's own test is slow."""
    bits = x.reshape(-1).view(f"u{x.itemsize}")
    exponent = np.array(np.inf, x.dtype).view(bits.dtype)
    return not any(((bits[part] & exponent) == exponent).any() for part in slabs(bits))


def dequantized(
    parts: Sequence[HostArray], scheme: Quantization, dtype: np.dtype[np.generic]
) -> HostArray:
    mx, flat = namespace("mlx"), [x.reshape(-1, x.shape[-1]) for x in parts]
    result = np.empty((len(flat[0]), flat[1].shape[1] * scheme.group_size), dtype)
    for rows in slabs(result):
        packed, *others = (convert(x[rows], "mlx") for x in flat)
        others = [x if x.dtype == mx.uint8 else x.astype(mx.float32) for x in others]
        result[rows] = np.asarray(
            mx.dequantize(packed, *others, **scheme._asdict(), dtype=mx.float32)
        )
    return result.reshape(*parts[0].shape[:-1], -1)


def read_packed(weight: Weight) -> list[HostArray]:
    """A quantized weight's parts, as `mx.dequantize` takes them."""
    packed, *others = (part.read() for part in weight.parts.values())
    if weight.in_blocks:
        packed = packed.reshape(*packed.shape[:2], -1).view(np.uint32)
    return [packed, *others]


def quantized_entries(weight: Weight, shape: tuple[int, ...]) -> dict[str, tensors.Entry]:
    """The entries of a quantized weight's parts, if its rows are now those of `shape`."""
    if weight.in_blocks:
        return {name: x.entry for name, x in weight.parts.items()}
    return {
        name: tensors.Entry.of(x.entry.dtype, (*shape[:-1], x.shape[-1]))
        for name, x in weight.parts.items()
    }


def quantized(x: HostArray, weight: Weight, scheme: Quantization) -> list[HostArray]:
    """`x` is [..., out, in]. The parts are as `mx.quantize` gives them."""
    mx, flat = namespace("mlx"), x.reshape(-1, x.shape[-1])
    packed, groups = x.shape[-1] * scheme.bits // 32, x.shape[-1] // scheme.group_size
    parts = [np.empty((*x.shape[:-1], packed), np.uint32)]
    for part in list(weight.parts.values())[1:]:
        parts.append(np.empty((*x.shape[:-1], groups), tensors.DTYPES[part.entry.dtype]))
    for rows in slabs(flat):
        narrow = convert(flat[rows].astype(tensors.DTYPES[weight.entry.dtype]), "mlx")
        for result, piece in zip(parts, mx.quantize(narrow, **scheme._asdict()), strict=True):
            result.reshape(len(flat), -1)[rows] = to_numpy(piece)
    return parts
