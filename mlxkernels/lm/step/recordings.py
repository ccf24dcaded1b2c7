"""A model's recordings. They decide for each call whether to replay, to record or to run it."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.dense.standing_in import OTHER_BACKENDS
from mlxkernels.lm.step import compiled, joins, recording, snapshot
from mlxkernels.lm.step.errors import NotRecordable
from mlxkernels.lm.step.inputs import Inputs, MustGrow
from mlxkernels.lm.step.race import Race, Way
from mlxkernels.lm.step.recording import Call, Differs, Graph, Recording
from mlxkernels.lm.step.stand_ins import StandIns
from mlxkernels.lm.step.watching import watched
from mlxkernels.runtime import registry

MOST_RECORDINGS = 32  # of a model. The one that was used least recently goes first
MOST_BYTES = 2**28  # that they hold besides the model's own arrays
_ATTRIBUTE = "_mlxkernels_recordings"
_MOST_KEYS = 1024  # that are counted or refused
_ATTEMPTS = 3
# A step is recorded once it has run so often. The number doubles whenever recordings go stale
# before they have paid for themselves.
_FIRST_PATIENCE, _MOST_PATIENCE, _REPLAYS_THAT_PAY = 2, 256, 16

is_on = False  # the latest patch wants steps recorded
is_compiled = False  # and by `mx.compile`, in place of a tape
is_in_a_model = ContextVar("is_in_a_model", default=False)  # whose parts are models too
_all: "weakref.WeakSet[Recordings]" = weakref.WeakSet()


def of(model: Any) -> "Recordings":
    attributes = vars(model)
    if attributes.get(_ATTRIBUTE) is None:
        attributes[_ATTRIBUTE] = Recordings()
    found: Recordings = attributes[_ATTRIBUTE]
    return found


def count_in(module: Any) -> int:
    return len(vars(module).get(_ATTRIBUTE) or ())


def obstacles_in(module: Any) -> set[str]:
    return of(module).obstacles if _ATTRIBUTE in vars(module) else set()


def finished_races(model: Any) -> list[Race]:
    """That of the model, or those of the models inside it."""
    races = [of(x).race for x in model.modules() if vars(x).get(_ATTRIBUTE) is not None]
    return [race for race in races if race.winner is not None]


def forget_all() -> None:
    joins.forget()
    for recordings in list(_all):
        recordings.forget()


def forget_stale() -> None:
    """Lets go of the weights that a model no longer has."""
    for recordings in list(_all):
        recordings.forget_if_stale()


class _Key(NamedTuple):
    """Steps with equal keys share a recording."""

    kind: Hashable  # what is known of the call before its cache is read
    way: Way | None
    layout: Hashable  # of the inputs
    rooms: tuple[int, ...]


class Recordings:
    def __init__(self) -> None:
        self.replays = 0
        self.refusals: dict[Hashable, str] = {}
        self.obstacles: set[str] = set()  # in the caches of some calls
        self._model: Callable[[], Any] = type(None)
        self._recordings: dict[Hashable, Recording] = {}
        self._runs, self._failures = Counter[Hashable](), Counter[Hashable]()
        self._snapshot: snapshot.Snapshot | None = None
        self._patience, self._replays_before = _FIRST_PATIENCE, 0
        self._shows_keys = False  # so a recording serves one capacity
        self._joins: set[joins.Join] = set()  # kept for the next recording
        self.race = Race()
        self._lock = threading.Lock()
        _all.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model has None in its place, and so a pickle needs none of our classes."""
        return type(None), ()

    def __len__(self) -> int:
        return len(self._recordings)

    def forget(self) -> None:
        self._recordings, self.refusals, self._snapshot = {}, {}, None
        self._runs, self._failures, self._joins = Counter(), Counter(), set()

    def forget_if_stale(self) -> None:
        if self._snapshot is not None and self._lock.acquire(blocking=False):
            taken, model = self._snapshot, self._model()
            try:
                if taken is not None and (model is None or not taken.holds(model, self)):
                    self._go_stale()
            finally:
                self._lock.release()

    def run(
        self, model: Any, call: Call, given: Sequence[Array], cache: list[Any], options: Hashable
    ) -> Any:
        """The model's result. `options` stands for whatever else `call` passes to the model."""
        if not self._lock.acquire(blocking=False):  # another thread is in this model
            return call(given, cache)
        locks: list[Any] = []
        try:
            if self._snapshot is not None and not self._snapshot.holds(model, self):
                self._go_stale()
            kind: tuple[Any, ...] = options, *map(environment.raw_value, _VARIABLES)
            try:
                if is_compiled:
                    compiled.require_plain_keys(cache)
                    kind += given[0].shape, *map(type, cache), threading.get_ident()
                way = self._way_of(kind) if is_compiled else None
                # It reads a batch's offsets. After a step in Python, that waits for the GPU.
                step = None if way is Way.IN_PYTHON else Inputs(given, cache, locks)
            except NotRecordable as reason:
                if not isinstance(reason, MustGrow):
                    self.obstacles.add(str(reason))
                step = None
            if step is None:
                return call(given, cache)
            key = _Key(kind, way, tuple(step.key), tuple(step.rooms) if self._shows_keys else ())
            if (found := self._recordings.pop(key, None)) is not None and found.fits(step):
                self._recordings[key] = found
                self.replays += 1
                return found.commit(step, found.program.run(call, step, step.arrays))
            self._runs[key] += 1
            if key in self.refusals:
                is_in_a_model.set(False)  # so that a model within this one may be recorded
            elif self._runs[key] > self._patience:
                return self._record(model, call, step, key)
            if len(self._runs) > _MOST_KEYS:
                self.forget()
            del step
            return call(given, cache)
        finally:
            for lock in locks:
                lock.release()
            self._lock.release()

    def _way_of(self, kind: Hashable) -> Way:
        if kind in self.refusals:
            is_in_a_model.set(False)
            return Way.IN_PYTHON
        if self.race.winner is Way.IN_PYTHON and self._snapshot is not None:
            self.forget()
        return self.race.way_of(kind)

    def _go_stale(self) -> None:
        has_paid = self.replays - self._replays_before >= _REPLAYS_THAT_PAY
        self._patience = _FIRST_PATIENCE if has_paid else min(2 * self._patience, _MOST_PATIENCE)
        self._replays_before = self.replays
        self.forget()

    def _record(self, model: Any, call: Call, step: Inputs, key: _Key) -> Any:
        """The step is the model's own, unless it is sharded: a collective must run only once."""
        given, cache = step.given, step.cache
        try:
            graph, groups = self.graph(model, call, step)
            is_sharded = recording.is_sharded(graph)
            made, outputs = self._first_run(call, graph, groups if key.way is Way.FUSED else None)
        except NotRecordable as reason:
            self._refuse(key, reason)
            return call(given, cache)
        if graph.stand_ins.shows_keys:
            self._shows_keys, key = True, key._replace(rooms=tuple(step.rooms))
        if is_sharded:
            self._keep(key, made)
            return made.commit(step, outputs)
        found = recording.to_compare(made, outputs)
        del graph, outputs  # or the model would copy its keys to add to them
        result = call(given, cache)
        try:
            recording.require_same(found, result, step)
            self._keep(key, made)
        except NotRecordable as reason:
            self._refuse(key, reason)
        return result

    def _first_run(
        self, call: Call, graph: Graph, groups: list[joins.Group] | None
    ) -> tuple[Recording, list[Array]]:
        step, arrays = graph.stand_ins.step, recording.arrays_of_first_run(graph.stand_ins)
        if graph.stand_ins.link is not compiled:
            tape, outputs = recording.lowered(graph, arrays)
            graph.stand_ins.release()  # or they would keep this step's states
            return recording.of(graph, tape), outputs
        graph.outputs.clear()  # or it would keep each weight that a join moves
        graph.stand_ins.release()
        forget_stale()  # a model around this one may hold weights that have been replaced
        joined = None if groups is None else list(map(joins.of, groups))
        self._joins.update(joined or ())
        program = compiled.CompiledStep(joined)
        return recording.of(graph, program), program.run(call, step, arrays)

    def graph(self, model: Any, call: Call, step: Inputs) -> tuple[Graph, list[joins.Group]]:
        """The model's graph, and on Metal the layers that read the same input.

        For a tape it is built first without showing the model its keys, and then with.
        """
        link = None if is_compiled else _link_to_mlx()
        if link is None and not compiled.suits_device():
            raise NotRecordable("it does not run on the GPU")
        if self._snapshot is None or not self._snapshot.holds(model, self):
            self.forget()
            self._model, self._snapshot = weakref.ref(model), snapshot.Snapshot(link, model, self)
        if link is None:
            return self._graph(model, call, StandIns(compiled, step, bool(step.positions)))
        try:
            return self._graph(model, call, StandIns(link, step, shows_keys=False))
        except NotRecordable as first_reason:
            if not step.positions or isinstance(first_reason, MustGrow):
                raise
            try:
                stand_ins = StandIns(link, step, shows_keys=True)
            except NotRecordable:
                raise first_reason from None
            return self._graph(model, call, stand_ins)

    def _graph(
        self, model: Any, call: Call, stand_ins: StandIns
    ) -> tuple[Graph, list[joins.Group]]:
        taken = self._snapshot
        assert taken is not None
        mx, lists = namespace("mlx"), taken.lists()
        random_key = mx.random.state[0].tolist()
        try:
            finding: Any = joins.found() if is_compiled else contextlib.nullcontext([])
            with mlx_probe().uncompiled(), finding as groups, watched() as ran:
                graph = recording.graph_of(call, stand_ins)
        finally:
            mx.random.seed(random_key[0] << 32 | random_key[1])
            if has_changed := not taken.holds(model, self):
                for items, length in lists:
                    if mx.array in map(type, items[length:]):  # made of placeholders
                        del items[length:]
        if has_changed:
            raise NotRecordable("it changes while it runs")
        layers = stand_ins.step.layers.values()
        cache_classes = {type(layer) for group in layers for layer in group}
        taken.add_code(model, self, ran | stand_ins.code, cache_classes)
        return graph, groups

    def _refuse(self, key: _Key, reason: NotRecordable) -> None:
        self._failures[key] += isinstance(reason, Differs)
        is_passing = isinstance(reason, MustGrow) or 0 < self._failures[key] < _ATTEMPTS
        if not is_passing:
            is_general = is_compiled and not isinstance(reason, Differs)
            self.refusals[key.kind if is_general else key] = str(reason)

    def _keep(self, key: Hashable, made: Recording) -> None:
        if made.program.own_bytes > MOST_BYTES:
            raise NotRecordable(f"it computes over {MOST_BYTES >> 20} MiB from its weights alone")
        kept = self._recordings
        kept[key], self._failures[key] = made, 0
        while len(kept) > MOST_RECORDINGS or _own_bytes(kept) > MOST_BYTES:
            del kept[next(iter(kept))]


def _own_bytes(recordings: dict[Hashable, Recording]) -> int:
    return sum(x.program.own_bytes for x in recordings.values())


def _link_to_mlx() -> Any:
    if environment.raw_value(b"MLXKERNELS_BACKEND") in OTHER_BACKENDS:
        raise NotRecordable("MLXKERNELS_BACKEND names another back end than the C++ kernels'")
    if (link := registry.backend("jax").tapes()) is None:
        raise NotRecordable("the C++ kernels are not in use")
    return link


_VARIABLES = tuple(dict.fromkeys(name for op in registry.OPS for name in op.variables))
