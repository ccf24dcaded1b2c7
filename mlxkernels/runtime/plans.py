"""The table of plans. A warm call finds its plan here, and calls it."""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from mlxkernels.core import environment, jax_arrays
from mlxkernels.core.arrays import kind_of
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.core.kernel import AnySignature, Run, Upstream
from mlxkernels.core.op import AnyOp, Results, Role, RunPart
from mlxkernels.core.tracing import is_traced
from mlxkernels.runtime import binding, selection, states_at
from mlxkernels.runtime.call import AnyCall, Call, Explanation
from mlxkernels.runtime.selection import Choice, Preferences
from mlxkernels.runtime.validation import validate

# Decoding repeats a few short signatures for ever, while prompts come in every length. So each op
# keeps only its latest long plans, and those never push out a short one.
_SHORT_TOKENS = 8
_MOST_SHORT_PLANS = 512
_MOST_LONG_PLANS = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The bound kernel for one signature, device and set of preferences."""

    signature: AnySignature
    variant: str  # of the kernel
    prepare: Callable[[Any], Any] | None  # casts a caller's inputs, and checks their offsets
    run: Run[Any]  # takes prepared inputs
    untraced: Run[Any]  # as in `Bound`
    explain: Callable[[Any], Explanation]
    again: Run[Any]  # plans and runs a related call
    # Binds the kernel so that it also gives the states at these stops, if it can.
    with_stops: Callable[[tuple[int, ...]], Run[Any]] | None

    def run_unprepared(self, inputs: Any, stops: tuple[int, ...]) -> Results:
        """Takes a caller's inputs, and also gives the states at any stops."""
        if self.prepare is not None:
            inputs = self.prepare(inputs)
        return self.run_with_states(inputs, stops) if stops else self.run(inputs)

    def run_with_states(self, inputs: Any, wanted: tuple[int, ...]) -> Results:
        """The results, and then each state at these positions."""
        if self.with_stops is not None and states_at.are_stops(self.signature, wanted):
            return self.with_stops(wanted)(inputs)
        return states_at.run(self.signature, inputs, wanted, self.again)


_plans: dict[Hashable, Plan] = {}
shortcuts: dict[Hashable, Any] = {}  # what callers have made from plans. It is dropped with them
_oldest_first: dict[Hashable, deque[Hashable]] = defaultdict(deque)
_lock = threading.Lock()
watcher: ContextVar[list[tuple[Plan, Any]] | None] = ContextVar("watcher", default=None)


def find(call: AnyCall) -> Plan:
    """The plan for this call. Making one checks the call, so a bad call never finds any."""
    op, inputs, options, backend, variant, _, title, direction, traced, upstream, stops = call
    key: Hashable
    try:
        if op.plan_key is None or direction == "backward":
            arrays: object = tuple(
                [x if x is None else (type(x), x.shape, x.dtype) for x in inputs]
            )
        else:
            arrays = op.plan_key(inputs, options)
        mx = sys.modules.get("mlx.core")
        if mx is not None and type(inputs[0]) is mx.array:
            place: Hashable = mx.default_device() == mx.cpu
        else:
            place = jax_arrays.surroundings(inputs)
        variables = tuple(map(environment.raw_value, op.variables))
        preferences = backend, variant, variables, upstream, bool(stops)
        key = op, arrays, place, options, preferences, title, direction, traced
        plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError, ValueError):
        key = plan = None  # some argument is malformed, and the checks will say which
    if plan is None:
        if (numbers := _with_numbers(options)) is not options:
            return find(call._replace(options=numbers))
        plan = _make(call)
        if key is not None:
            _keep(key, plan)
    if (found := watcher.get()) is not None:
        found.append((plan, inputs))
    return plan


def _with_numbers(options: Any) -> Any:
    """An MLX array in place of a number is read at every call, since it may change in place."""
    if not isinstance(options, tuple) or "mlx" not in map(kind_of, options):
        return options
    return type(options)(*(x.item() if kind_of(x) == "mlx" else x for x in options))


@contextlib.contextmanager
def watched() -> Iterator[list[tuple[Plan, Any]]]:
    """Collects each plan that this thread looks up, with the inputs of its call."""
    found: list[tuple[Plan, Any]] = []
    token = watcher.set(found)
    try:
        yield found
    finally:
        watcher.reset(token)


def forget() -> None:
    """Drops every plan, for when something that is not in their keys has changed."""
    with _lock:
        _plans.clear()
        shortcuts.clear()
        _oldest_first.clear()


def _keep(key: Hashable, plan: Plan) -> None:
    signature = plan.signature
    T = signature.op.first(signature.specs, Role.TOKENS).shape[signature.op.token_axis]
    is_short = T <= _SHORT_TOKENS and signature.direction == "forward"
    with _lock:
        keys = _oldest_first[signature.op, signature.direction, is_short]
        keys.append(key)
        _plans[key] = plan
        if len(keys) > (_MOST_SHORT_PLANS if is_short else _MOST_LONG_PLANS):
            _plans.pop(keys.popleft(), None)


def _make(call: AnyCall) -> Plan:
    signature, prepare = validate(call)
    signature = dataclasses.replace(signature, run_part=part_runner(call.backend, call.upstream))
    preferences = selection.preferences_of(call)
    choice = selection.choose(signature, preferences)
    again = _replanner(call, signature)
    if signature.kind == "jax" and binding.jax_autodiff().explicit_mesh(call.inputs) is not None:
        run = untraced = binding.jax_autodiff().left_to_the_compiler(signature, call.inputs, again)
    else:
        run, untraced = binding.bind(choice.backend, choice.kernel, signature, again)
    with_stops = _binder_of_stops(choice, signature, again)

    def explain(inputs: Any) -> Explanation:
        return choice.explanation

    if choice.kernel.reads_arrays and signature.kind == "mlx":
        reader = _Reader(signature, preferences, choice, run, again)
        run, explain = reader.run, reader.explain
    return Plan(
        signature, choice.kernel.variant, prepare, run, untraced, explain, again, with_stops
    )


def part_runner(backend: object, upstream: Upstream | None = None) -> RunPart:
    """Runs the parts of an op with the same request for a back end, and the same upstream."""

    def run_part(op: AnyOp, inputs: Any, options: Any, stops: tuple[int, ...] = ()) -> Results:
        call = Call(op, inputs, options, backend, upstream=upstream, stops=stops)
        return find(call).run_unprepared(inputs, stops)

    return run_part


def _binder_of_stops(
    choice: Choice, signature: AnySignature, again: Run[Any]
) -> Callable[[tuple[int, ...]], Run[Any]] | None:
    op, specs = signature.op, signature.specs
    if not choice.kernel.takes_stops or signature.kind != "mlx":
        return None
    if op.given(specs, Role.OFFSETS) or not op.first(specs, Role.TOKENS).size:
        return None

    @functools.lru_cache(maxsize=2)  # every layer of a model asks for the same ones
    def bind(stops: tuple[int, ...]) -> Run[Any]:
        stopping = dataclasses.replace(signature, stops=stops)
        return binding.bind(choice.backend, choice.kernel, stopping, again).untraced

    return bind


def _replanner(call: AnyCall, signature: AnySignature) -> Run[Any]:
    """Runs the same op with the same preferences on other prepared inputs, or its backward pass."""
    # It holds no array.
    like = call._replace(inputs=None, options=signature.options, states_at=None, stops=())

    def again(inputs: Any, cotangents: Results = ()) -> Results:
        related = like._replace(inputs=inputs)
        if cotangents:
            related = related._replace(direction="backward", traced=True)
        return find(related).run(inputs, cotangents)

    return again


@dataclasses.dataclass
class _Reader:
    """The plan for a kernel that evaluates its MLX inputs, as XLA and the simulator do.

    Inside a transformation that would hold on to memory, or fail. So unless its back end was
    named, it gives way there to a kernel that is lazy.
    """

    signature: AnySignature
    preferences: Preferences
    choice: Choice
    eager: Run[Any]
    again: Run[Any]

    def run(self, inputs: Any, cotangents: Results = ()) -> Results:
        if not self._gives_way(inputs):
            try:
                return self.eager(inputs, cotangents)
            except UnsupportedError as error:
                if not self.choice.was_named:
                    raise
                selection.give_up(self.preferences, error)
        return self._lazy[1](inputs, cotangents)

    def explain(self, inputs: Any) -> Explanation:
        return (self._lazy[0] if self._gives_way(inputs) else self.choice).explanation

    def _gives_way(self, inputs: Any) -> bool:
        return not self.choice.was_named and is_traced("mlx", inputs)

    @functools.cached_property
    def _lazy(self) -> tuple[Choice, Run[Any]]:
        traced = dataclasses.replace(self.signature, traced=True)
        choice = selection.choose(traced, self.preferences._replace(backend=None))
        return choice, binding.bind(choice.backend, choice.kernel, traced, self.again).run
