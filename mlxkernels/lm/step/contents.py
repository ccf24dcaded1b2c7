"""Notes what some objects hold, and tells whether they still do.

On a CPU the link to MLX does that (`snapshot.cpp`). These are the same functions for a Mac, where
nothing is compiled. Each loop runs inside the interpreter's own C code.
"""

import ctypes
import gc
import itertools
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array
from mlxkernels.lm.step import edits

_END = (Ellipsis,)  # it stands between two objects, or an entry could move from one to the next


class Contents(NamedTuple):
    holders: tuple[Any, ...]
    tables: list[dict[Any, Any]]  # those among them, whose keys the collector leaves out
    held: list[tuple[Any, ...]]  # they are kept alive, so that no other object gets an address
    addresses: list[bytes]


def _held(
    first: Any, holders: tuple[Any, ...], tables: list[dict[Any, Any]], skipped: object
) -> list[tuple[Any, ...]]:
    own = [x for table in (first, vars(first)) for x in table.items() if x[1] is not skipped]
    keys = itertools.chain.from_iterable(tables)
    return [(type(first), *itertools.chain(*own)), tuple(gc.get_referents(*holders)), tuple(keys)]


def _addresses(objects: tuple[Any, ...]) -> bytes:
    """`==` would take equal objects for the same, and would compute on arrays."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * tuple.__itemsize__)


def contents(first: Any, others: list[Any], skipped: object) -> Contents:
    holders = []
    for x in others:
        if isinstance(x, type):
            holders += gc.get_referents(vars(x))  # the table behind the read-only view
        elif hasattr(x, "__dict__"):
            holders.append(vars(x))
        holders += x, _END
    tables = [x for x in holders if isinstance(x, dict)]
    held = _held(first, tuple(holders), tables, skipped)
    return Contents(tuple(holders), tables, held, list(map(_addresses, held)))


def has_contents(first: Any, others: list[Any], skipped: object, expected: Contents) -> bool:
    held = _held(first, expected.holders, expected.tables, skipped)
    return list(map(_addresses, held)) == expected.addresses


class Values:
    """Tells whether some arrays have been edited."""

    def __init__(self, arrays: list[Array]) -> None:
        self._watch = edits.Watch(arrays)
        # `mx.compile` writes a lone number into its kernels, where a write through NumPy misses it.
        self._lone = [x for x in arrays if x.size == 1]
        self._numbers = self._read()

    def are_same(self) -> bool:
        return not self._watch.edited and self._read() == self._numbers

    def _read(self) -> list[bytes]:
        return list(map(bytes, map(memoryview, self._lone)))  # type: ignore[arg-type]
