"""The one dispatcher: which back end takes a call, and running it there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlxkernels import _arrays, _platform, _settings, _states_at, _transforms
from mlxkernels._arrays import Array, Kind
from mlxkernels._call import Backend, Call, Request, load
from mlxkernels._errors import UnsupportedError, warn_once
from mlxkernels._math.inputs import without_tokens
from mlxkernels._validate import Checker


class _Entry(NamedTuple):
    package: str
    library: Kind  # what it needs installed
    takes: tuple[Kind, ...]  # other arrays are converted to `library`'s and back


_BACKENDS = {
    "metal": _Entry("metal", "mlx", ("mlx",)),
    "jax": _Entry("portable", "jax", ("jax", "mlx", "numpy")),
    "mlx": _Entry("plain", "mlx", ("mlx",)),
    "metal-sim": _Entry("metal.sim", "mlx", ("mlx",)),
}
_NAMES = {name: name for name in _BACKENDS}


@dataclass(frozen=True)
class Explanation:
    """Where a call runs, and why."""

    backend: str
    variant: str
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}/{self.variant}: {self.reason}"


def backend_request(check: Checker, backend: object) -> Request | None:
    """The wish in an op's `backend` argument, or else in the environment."""
    if backend is None:
        setting = _settings.choice(_NAMES, "MLXKERNELS_BACKEND")
        return setting and Request(*setting, binding=False)
    if not isinstance(backend, str) or backend not in _BACKENDS:
        expected = ", ".join(map(repr, _BACKENDS))
        raise check.value_error(f"backend is {backend!r}; expected None or one of {expected}.")
    return Request(backend, f"backend={backend!r}", binding=True)


def plan(call: Call) -> Explanation:
    if (wish := call.backend) is not None:
        try:
            return _ask(call, wish.name, wish.source)
        except UnsupportedError as error:
            message = f"[{call.op}] {wish.source} cannot run this call: {error}."
            if wish.binding:
                raise UnsupportedError(message) from None
            warn_once(f"{message} Choosing automatically.")

    first, why = "jax", f"{_arrays.TITLES[call.kind]} arrays"
    if call.kind == "mlx":
        platform = _platform.of_mlx()
        first, why = "metal" if platform == "metal" else "jax", f"{why} on {platform}"
    try:
        return _ask(call, first, why)
    except UnsupportedError as error:
        why = str(error)
    if first == "metal" and call.variant is not None and call.variant.binding:
        raise UnsupportedError(f"[{call.op}] Metal cannot run this call: {why}.")
    try:
        return _ask(call, "mlx", why)
    except UnsupportedError as error:
        raise UnsupportedError(f"[{call.op}] No back end can run: {why}, and {error}.") from None


def run(call: Call) -> tuple[Array, ...]:
    if call.states_at is not None:
        return _states_at.run(call, run)
    chosen = plan(call)
    if call.is_recurrent and 0 in call.inputs[0].shape:
        return without_tokens(_arrays.namespace(call.kind), call.inputs)
    entry = _BACKENDS[chosen.backend]
    if call.kind in entry.takes:
        return run_as(call, chosen)
    inputs = [None if x is None else _arrays.convert(x, entry.library) for x in call.inputs]
    results = run_as(call._replace(kind=entry.library, inputs=call.inputs._make(inputs)), chosen)
    where = _arrays.placement(call.inputs)
    return tuple(_arrays.convert(x, call.kind, where) for x in results)


def _backend(name: str) -> Backend:
    return load(f"{_BACKENDS[name].package}.backend").BACKEND


def _ask(call: Call, name: str, why: str) -> Explanation:
    entry = _BACKENDS[name]
    if reason := _arrays.missing(entry.library):
        raise UnsupportedError(reason)
    if call.kind not in entry.takes and _arrays.is_traced(call.kind, call.inputs):
        raise UnsupportedError("MLX cannot read arrays inside a JAX transformation")
    choice = _backend(name).choose(call)
    return Explanation(name, choice.variant, f"{why}; {choice.reason}")


def run_as(call: Call, chosen: Explanation) -> tuple[Array, ...]:
    """On arrays that the chosen back end takes."""
    backend = _backend(chosen.backend)
    # Results that are computed at once would turn lazy again if they were wrapped for nothing.
    at_once = chosen.backend == "jax"
    if call.kind != "mlx" or (at_once and not _transforms.is_transformed(call.arrays)):
        return backend.run(call, chosen.variant)

    def again(arrays: Sequence[Array | None]) -> tuple[Array, ...]:
        following = call.with_arrays(arrays)
        if following.cotangents and not call.is_recurrent and chosen.backend != "jax":
            following = following._replace(backend=Request("mlx", "a backward pass", binding=True))
        return run(following)

    rules = _transforms.Rules(
        kernel=lambda arrays: backend.run(call.with_arrays(arrays), chosen.variant),
        equivalent=lambda arrays: _backend("mlx").run(call.with_arrays(arrays), "transformable"),
        again=again,
        has_backward=not call.cotangents,  # the gradient of a gradient has no kernel
        batched=_batched(call),
    )
    return _transforms.apply(rules, call.arrays)


def _batched(call: Call) -> list[bool]:
    """The arrays whose first axis a mapped axis can join. None can, if the rows are summed."""
    inputs = call.inputs
    if not call.is_recurrent or inputs.offsets is not None or (call.cotangents and inputs.shared):
        return [False] * len(call.arrays)
    return [name not in inputs.shared for name in inputs._fields] + [True] * len(call.cotangents)
