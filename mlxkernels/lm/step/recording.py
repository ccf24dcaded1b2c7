"""One recorded step of a model: making it, checking it against the model, and replaying it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.step import inputs
from mlxkernels.lm.step.errors import NotRecordable
from mlxkernels.lm.step.inputs import Inputs, Kind, Outcome
from mlxkernels.lm.step.stand_ins import StandIns
from mlxkernels.ops.common.samples import relative_error

_COLLECTIVES = ("AllReduce", "AllGather", "ReduceScatter")  # the ends of their names
_REFUSED = {"RandomBits": "it draws random numbers"}
_REFUSED |= dict.fromkeys(["Send", "Recv"], "it sends its activations to another process")
# How far a recording may lie from the model's own step. A mask changes the order of a sum.
_APART, _APART_IN_16_BITS = 1e-4, 4e-2

Call = Callable[[Sequence[Array], list[Any]], Any]  # the model, on its arrays and a prompt cache


class Graph(NamedTuple):
    """What the model has built from the placeholders."""

    stand_ins: StandIns
    outputs: list[Array]
    outcomes: dict[Kind, list[Outcome]]
    wrap: Callable[[Array], Any]  # makes the model's result of the first output


class Differs(NotRecordable):
    """The experts that a router chooses may turn on a rounding, so another step may yet agree."""


class Program(Protocol):
    """A `Tape` on a CPU, or a `CompiledStep` on Metal."""

    @property
    def own_bytes(self) -> int:
        """What it holds besides the model's arrays."""

    def fits(self, step: Inputs) -> bool: ...

    def run(self, call: Call, step: Inputs, arrays: Sequence[Array]) -> list[Array]: ...


class Tape:
    def __init__(self, tape: Any) -> None:
        self._tape = tape

    @property
    def own_bytes(self) -> int:
        return int(self._tape.own_bytes)

    def fits(self, step: Inputs) -> bool:
        return bool(self._tape.fits(step.arrays))

    def run(self, call: Call, step: Inputs, arrays: Sequence[Array]) -> list[Array]:
        outputs: list[Array] = self._tape.replay(arrays, step.holders)
        return outputs


@dataclasses.dataclass
class Recording:
    program: Program
    outcomes: dict[Kind, list[Outcome]]
    wrap: Callable[[Array], Any]
    # A model that is shown its keys may treat fewer of them otherwise than it was seen to.
    fewest_keys: int

    def fits(self, step: Inputs) -> bool:
        has_enough = not self.fewest_keys or _keys_of(step) >= self.fewest_keys
        return has_enough and self.program.fits(step)

    def commit(self, step: Inputs, outputs: list[Any]) -> Any:
        """Puts a run's outputs into the cache, and gives the model's result."""
        outputs.append(None)
        for kind, layers in step.layers.items():
            kind.commit(layers, self.outcomes[kind], outputs, step.T)
        return self.wrap(outputs[0])


def _keys_of(step: Inputs) -> int:
    return max((max(position.earlier_keys) for position in step.positions), default=0)


def graph_of(call: Call, stand_ins: StandIns) -> Graph:
    """Runs the model on the stand-ins. Nothing is computed."""
    mx, outputs = namespace("mlx"), list[Array]()

    def add(x: Array | None) -> int:
        if x is None:
            return -1
        if not isinstance(x, mx.array):
            raise NotRecordable(f"it leaves a {type(x).__name__} in its cache")
        outputs.append(x)
        return len(outputs) - 1

    cache = list(stand_ins.cache)
    try:
        logits, wrap = _unwrapped(call(stand_ins.given, cache))
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        if cause.startswith(("[eval]", "[async_eval]")):
            raise NotRecordable("it reads the value of a position or of an array") from None
        raise NotRecordable(f"it needs its position or its keys as they are ({cause})") from None
    if list(map(id, cache)) != list(map(id, stand_ins.cache)):
        raise NotRecordable("it replaces a cache")
    add(logits)
    outcomes = {kind: [x.outcome(add) for x in group] for kind, group in stand_ins.layers.items()}
    return Graph(stand_ins, outputs, outcomes, wrap)


def is_sharded(graph: Graph) -> bool:
    """Raises `NotRecordable` for a primitive that a replay cannot repeat."""
    names = set(graph.stand_ins.link.primitives_of(graph.outputs))
    for name in names & _REFUSED.keys():
        raise NotRecordable(_REFUSED[name])
    has_collective = any(name.endswith(_COLLECTIVES) for name in names)
    if has_collective and graph.stand_ins.shows_keys:
        raise NotRecordable("it is sharded, and reads its keys directly")
    return has_collective


def _unwrapped(result: Any) -> tuple[Array, Callable[[Array], Any]]:
    """mlx-vlm's models give their logits in a dataclass."""
    if isinstance(result, namespace("mlx").array):
        return result, lambda logits: logits
    if dataclasses.is_dataclass(result):
        given = [name for name, value in vars(result).items() if value is not None]
        if given == ["logits"]:
            kind: Any = type(result)
            return result.logits, lambda logits: kind(logits=logits)  # type: ignore[union-attr]
    raise NotRecordable("it gives more than its logits")


def lowered(graph: Graph, arrays: Sequence[Array]) -> tuple[Tape, list[Array]]:
    """The tape, and the outputs of its first run. That changes nothing that a cache holds."""
    stand_ins = graph.stand_ins
    try:
        tape, outputs = stand_ins.link.lower(
            stand_ins.placeholders, graph.outputs, arrays, stand_ins.step.holders
        )
    except ValueError as error:
        raise NotRecordable(str(error)) from None
    return Tape(tape), outputs


def of(graph: Graph, program: Program) -> Recording:
    fewest_keys = _keys_of(graph.stand_ins.step) if graph.stand_ins.shows_keys else 0
    return Recording(program, graph.outcomes, graph.wrap, fewest_keys)


def arrays_of_first_run(stand_ins: StandIns) -> list[Array]:
    """If the model is shown its keys, the spare ones are large, and show if no mask hides them."""
    if not stand_ins.shows_keys:
        return stand_ins.step.arrays
    step = stand_ins.step
    mx, arrays, positions = namespace("mlx"), list(step.arrays), list(step.positions)
    for index, place in stand_ins.key_arrays.items():
        x, used = arrays[index], max(positions[place].earlier_keys) + step.T
        wrong = 30 * mx.cos(mx.arange(x.shape[3])).astype(x.dtype)
        arrays[index] = mx.where(mx.arange(x.shape[2])[:, None] < used, x, wrong)
    return arrays


def to_compare(recording: Recording, outputs: Sequence[Array]) -> list[Array]:
    """Of a run's outputs, the logits and the recurrent states. New keys show in the logits."""
    states = [i for x in recording.outcomes.get(inputs.STATES, ()) for i in x.arrays if i >= 0]
    return [outputs[i] for i in (0, *states)]


def require_same(found: Sequence[Array], result: Any, step: Inputs) -> None:
    """`result` is that of the model's own step, which has left its states in the cache."""
    mx, layers = namespace("mlx"), step.layers.get(inputs.STATES, ())
    expected = [_unwrapped(result)[0], *(x for own in layers for x in own.cache if x is not None)]
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        raise Differs("its recording gives other shapes than it does")
    is_narrow = any(x.dtype in (mx.bfloat16, mx.float16) for x in (*expected, *step.arrays))
    for ours, theirs in zip(found, expected, strict=True):
        if not mx.array_equal(ours, theirs):
            error = relative_error(*(np.array(x.astype(mx.float32)) for x in (ours, theirs)))
            if not error <= (_APART_IN_16_BITS if is_narrow else _APART):
                raise Differs("its recording computes something else than it does")
