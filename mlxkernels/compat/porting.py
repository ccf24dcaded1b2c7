"""What the ports of other libraries' functions share."""

from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, namespace
from mlxkernels.core.checks import INTEGERS, Checker
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.core.tracing import is_traced


class Port:
    """One call. Its errors name the original's function, arguments and layouts."""

    def __init__(self, name: str, required: dict[str, Array], **optional: Array | None) -> None:
        self.check, self.sizes = Checker(name), dict[str, int]()
        self.kind = self.check.kind(required, optional)
        self.xp, self.arrays = namespace(self.kind), required | optional

    def shapes(self, **layouts: str) -> None:
        """Checks those of these arrays that were given, against layouts such as "H|H P"."""
        for name, layout in layouts.items():
            if (x := self.arrays[name]) is not None:
                self.check.shape(name, x, self.sizes, *layout.split("|"))

    def refuse(self, **options: Any) -> None:
        for name, value in options.items():
            if value is not None and value is not False:
                raise UnsupportedError(f"[{self.check.op}] {name} is not supported.")

    def integers(self, name: str, layout: str) -> HostArray | None:
        """The values of an index array, or None if it is traced."""
        x = self.arrays[name]
        assert x is not None
        self.shapes(**{name: layout})
        self.check.dtype(name, x, INTEGERS)
        return None if is_traced(self.kind, [x]) else np.asarray(x).astype(np.int64)

    def readable(self, name: str, layout: str) -> HostArray:
        """The values of an index array that decides shapes."""
        if (values := self.integers(name, layout)) is None:
            raise UnsupportedError(f"[{self.check.op}] A traced {name} is not supported.")
        return values

    def sequence_starts(self) -> HostArray:
        """[batch, L] bool: where `seq_idx` begins a sequence."""
        labels = self.readable("seq_idx", "batch L")
        return np.diff(labels, axis=1, prepend=labels[:, :1] - 1) != 0

    def offsets(self, starts: HostArray) -> Array:
        """`cu_seqlens` for all rows laid end to end."""
        return self.xp.array(np.append(np.flatnonzero(starts), starts.size).astype(np.int32))


class Slots:
    """The rows of a pool of states that a batch uses. A negative index stands for none."""

    def __init__(self, port: Port, pool: Array, name: str) -> None:
        self._xp, self._pool, self._indices = port.xp, pool, port.arrays[name]
        rows = port.sizes["batch"]
        if self._indices is None:
            if len(pool) != rows:
                raise port.check.value_error(f"the state has {len(pool)} rows; expected {rows}.")
        elif (values := port.integers(name, "batch")) is not None:
            used = values[values >= 0]
            if used.max(initial=0) >= len(pool) or len(set(used)) < len(used):
                raise port.check.value_error(
                    f"{name} is {values}; expected distinct rows below {len(pool)}."
                )

    def take(self) -> Array:
        if self._indices is None:
            return self._pool
        return self._pool[self._xp.maximum(self._indices, 0)]

    def mask(self, T: int) -> Array | None:
        if self._indices is None:
            return None
        return self._xp.broadcast_to(self._indices[:, None] >= 0, (len(self._indices), T))

    def put(self, states: Array) -> Array:
        """The pool with these rows replaced."""
        xp, pool = self._xp, self._pool
        states = states.reshape(-1, *pool.shape[1:]).astype(pool.dtype)
        if self._indices is None:
            return states
        hits = xp.arange(len(pool))[:, None] == self._indices
        changed = hits.any(axis=1).reshape(-1, *[1] * (pool.ndim - 1))
        return xp.where(changed, states[hits.argmax(axis=1)], pool)


def one_row(x: Array | None) -> Any:
    """[batch, L, ...] as [1, batch * L, ...]."""
    return None if x is None else x.reshape(1, x.shape[0] * x.shape[1], *x.shape[2:])
