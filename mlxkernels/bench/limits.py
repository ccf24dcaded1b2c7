"""How fast this machine multiplies matrices and moves memory, as yardsticks for a kernel."""

import functools
import os
import timeit
from collections.abc import Callable

import numpy as np

from mlxkernels import device
from mlxkernels.bench.harness import Skip
from mlxkernels.core.arrays import Array, Kind, convert

_MAX_COPY_BYTES = 2**28


def physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_memory(needed: int) -> None:
    if needed > (memory := physical_bytes()):
        raise MemoryError(
            f"these sizes need about {needed / 2**30:.0f} GiB, and this machine has "
            f"{memory / 2**30:.0f}. Give smaller --tokens or --size."
        )


def skip_unless_it_fits(what: str, needed: int) -> None:
    """A peer may take half of the memory."""
    if needed > physical_bytes() / 2:
        raise Skip(f"{what} would take about {needed / 2**30:.0f} GiB")


def library_for(library: str | None) -> Kind:
    """Whose operations set the limit. On a CPU that is NumPy, whose BLAS is a tuned one."""
    if library is None or device.current(library).platform == "cpu":
        return "numpy"
    return "mlx" if library == "mlx" else "jax"


def _best_seconds(operation: Callable[[], Array], repeat: int) -> float:
    return min(timeit.repeat(lambda: device.synchronize(operation()), number=1, repeat=repeat))


@functools.cache
def flops_per_second(kind: Kind, side: int = 2048) -> float:
    x = convert(np.random.default_rng(0).random((side, side), np.float32), kind)
    y = x + 1  # NumPy would take a cheaper route for a product with itself
    return 2 * side**3 / _best_seconds(lambda: x @ y, 5)


@functools.cache
def bytes_per_second(kind: Kind, size: int) -> float:
    """For a working set of `size` bytes, half of them read and half written."""
    source = np.ones(min(size, _MAX_COPY_BYTES) // 8 + 1, np.float32)
    if kind == "numpy":
        target = source.copy()
        return 2 * source.nbytes / _best_seconds(lambda: np.negative(source, out=target), 20)
    x = convert(source, kind)
    return 2 * source.nbytes / _best_seconds(lambda: -x, 20)


@functools.cache
def read_bytes_per_second(kind: Kind, size: int) -> float:
    """For a matrix of `size` bytes that multiplies one vector."""
    matrix = convert(
        np.ones((min(size, 4 * _MAX_COPY_BYTES) // 2**14 + 1, 2**12), np.float32), kind
    )
    vector = matrix[0] * 1
    return matrix.nbytes / _best_seconds(lambda: matrix @ vector, 10)


def seconds(library: str | None, flops: int, size: int) -> float:
    """The time of `flops` at the matrix rate or of moving `size` bytes, whichever is longer."""
    kind = library_for(library)
    return max(flops / flops_per_second(kind), size / bytes_per_second(kind, size))
