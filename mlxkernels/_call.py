"""What an op hands to the dispatcher, and what the dispatcher asks of a back end."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from mlxkernels._arrays import Array, Kind


class Request(NamedTuple):
    """A wish for a back end or a variant."""

    name: str
    source: str  # as the user wrote it, such as `chunk_size=8`
    binding: bool  # an argument is an order, an environment variable only a preference


class Call(NamedTuple):
    """One validated call of an op."""

    op: str  # the public name
    module: str  # the name of the op's module in every back end
    kind: Kind
    inputs: Any  # a named tuple of arrays, None if left out
    options: Any  # the op's hashable named tuple of everything else
    backend: Request | None
    variant: Request | None
    cotangents: tuple[Array, ...] = ()  # of the results, in a call for gradients
    states_at: tuple[int, ...] | None = None

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        return *self.inputs, *self.cotangents

    @property
    def is_recurrent(self) -> bool:
        """Its inputs then follow `_math.inputs`. Any other op has a module in each back end."""
        return "state" in self.inputs._fields

    @property
    def kernel_name(self) -> str:
        """Of the C++ file."""
        return self.module + "_backward" * bool(self.cotangents)

    def with_arrays(self, arrays: Sequence[Array | None]) -> "Call":
        """The inverse of `arrays`."""
        count = len(self.inputs)
        inputs = self.inputs._make(arrays[:count])
        return self._replace(inputs=inputs, cotangents=tuple(arrays[count:]))

    def implementation(self, package: str) -> Any:
        """This op's module in a subpackage of mlxkernels."""
        return load(f"{package}.{self.module}")


class Choice(NamedTuple):
    variant: str
    reason: str


class Backend(Protocol):
    def choose(self, call: Call) -> Choice:
        """The variant for `call`, or an `UnsupportedError` that holds the bare reason."""

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        """The results of a call that is not empty.

        Given cotangents, they are the gradients of `operands(inputs)`, and then the state's.
        """


@functools.cache
def load(module: str) -> Any:
    return importlib.import_module(f"mlxkernels.{module}")
