"""Two modes that change how every recurrent layer runs. Each holds for one thread."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from mlxkernels.core.arrays import Array

# While the patch compares a library's code with ours, no kernel is built or run. Stock code stays
# stock, and our layers use their ops' definitions. A stock layer that has won a race runs so too.
on_trial = ContextVar("on_trial", default=False)

# While a model reads packed examples: where each starts, with all rows laid end to end.
packed_offsets: ContextVar[Array | None] = ContextVar("packed_offsets", default=None)


@contextlib.contextmanager
def set_to(mode: ContextVar[Any], value: object) -> Iterator[None]:
    token = mode.set(value)
    try:
        yield
    finally:
        mode.reset(token)
