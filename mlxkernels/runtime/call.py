"""What a public function hands to the runtime."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias

from mlxkernels.core.kernel import Direction, Upstream
from mlxkernels.core.op import ArraysT, Op, OptionsT


class Request(NamedTuple):
    """A request for a back end or a variant."""

    name: str
    source: str  # as the user wrote it, such as `chunk_size=8`
    is_required: bool  # an argument never falls back, and an environment variable may


class Call(NamedTuple, Generic[ArraysT, OptionsT]):
    """One call of an op. Its arrays, `backend` and `states_at` have not been checked yet."""

    op: Op[ArraysT, Any, OptionsT]
    inputs: ArraysT
    options: OptionsT
    backend: object = None
    variant: Request | None = None
    states_at: object = None
    title: str | None = None  # the name in its errors, if that is not the op's
    direction: Direction = "forward"
    traced: bool = False  # it is known to be part of a transformation
    upstream: Upstream | None = None
    stops: tuple[int, ...] = ()  # where the caller will want the states, so that a race counts them


AnyCall: TypeAlias = Call[Any, Any]


@dataclass(frozen=True)
class Explanation:
    """Where a call runs, and why."""

    backend: str
    variant: str
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}/{self.variant}: {self.reason}"
