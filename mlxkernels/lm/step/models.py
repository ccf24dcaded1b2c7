"""Sends a model's short calls on a cache to its recordings, whatever its architecture."""

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlxkernels.core import interrupts
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.patching import patch_targets
from mlxkernels.lm.patching.patch_targets import Change, Finder, Site
from mlxkernels.lm.step import recording, recordings
from mlxkernels.lm.step.errors import NotRecordable
from mlxkernels.lm.step.inputs import Inputs
from mlxkernels.lm.step.race import Way
from mlxkernels.lm.step.recordings import is_in_a_model

MOST_TOKENS, MOST_ROWS = 8, 64
_MODULES = re.compile(r"mlx_lm\.models\.|mlx_vlm\.models\..*\.language$")
_CONSTANTS = {type(None), bool, int}


def _recording(stock: Callable[..., Any]) -> Callable[..., Any]:
    has_cache_second = patch_targets.parameter_names(stock)[2:3] == ["cache"]
    mx, may_be_tracing = namespace("mlx"), mlx_probe().may_be_tracing

    @functools.wraps(stock)
    def either(model: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(kwargs)
        cache = args[1] if len(args) == 2 and has_cache_second else options.pop("cache", None)
        arrays = {name: options.pop(name) for name in [*options] if type(kwargs[name]) is mx.array}
        is_a_step = (
            type(cache) is list
            and len(args) == 1 + ("cache" not in kwargs)
            and type(args[0]) is mx.array
            and args[0].ndim == 2
            and 0 < args[0].shape[0] <= MOST_ROWS
            and 0 < args[0].shape[1] <= MOST_TOKENS
            and _CONSTANTS.issuperset(map(type, options.values()))
        )
        known = recordings.of(model)  # at once, or a model around this one would see a change
        if not is_a_step or not recordings.is_on or is_in_a_model.get() or may_be_tracing():
            known.forget_if_stale()
            return stock(model, *args, **kwargs)

        def call(given: Sequence[Array], layers: list[Any]) -> Any:
            named = dict(zip(arrays, given[1:], strict=True))
            return stock(model, given[0], cache=layers, **named, **options)

        given, stream = (args[0], *arrays.values()), repr(mx.default_stream(mx.default_device()))
        settings = stock, stream, *arrays, *options.items()
        with interrupts.deferred():  # or some layers would hold the token, and others not
            token = is_in_a_model.set(True)
            try:
                return known.run(model, call, given, cache, settings)
            finally:
                is_in_a_model.reset(token)

    vars(either).update(unrecorded=stock)
    return either


def _changes(model_class: type) -> list[Change]:
    call = vars(model_class).get("__call__")
    if not model_class.__name__.endswith("Model") or not _MODULES.match(model_class.__module__):
        return []
    if not inspect.isfunction(call) or "cache" not in patch_targets.parameter_names(call):
        return []
    return [(model_class, "__call__", _recording(call))]


def _forgetting(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def update(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        recordings.forget_stale()
        return result

    return update


def _subclasses(base: type) -> Iterator[type]:
    children: list[type] = base.__subclasses__()
    for child in children:
        yield child
        yield from _subclasses(child)


def _find() -> Site:
    """Classes that are made later are patched as they are made."""
    module_class, later = importlib.import_module("mlx.nn").Module, contextlib.ExitStack()

    def on_subclass(cls: type, **options: Any) -> None:
        super(module_class, cls).__init_subclass__(**options)
        later.enter_context(patch_targets.applied(_changes(cls)))

    changes = [x for child in dict.fromkeys(_subclasses(module_class)) for x in _changes(child)]
    changes.append((module_class, "__init_subclass__", classmethod(on_subclass)))
    for name in ("update", "update_modules"):
        changes.append((module_class, name, _forgetting(getattr(module_class, name))))
    later.callback(recordings.forget_all)
    return Site("a decoding step is recorded and replayed", changes, undo=later.close)


FINDER = Finder("mlx.nn", _find)


def status(model: Any) -> str:
    """Whether its step is recorded, and why not."""
    if (reason := _why_not_recorded(model)) is None:
        obstacles = sorted({x for part in model.modules() for x in recordings.obstacles_in(part)})
        winners = {race.winner.value for race in recordings.finished_races(model) if race.winner}
        title = " and ".join(["recorded", *(f"fastest when {x}" for x in sorted(winners))])
        return ", except when ".join([title, *obstacles])
    has_recorded_part = any(map(recordings.count_in, model.modules()))
    if has_recorded_part and not recordings.count_in(model):
        return f"recorded for its layers alone, since {reason}"
    return f"not recorded, since {reason}"


def _why_not_recorded(model: Any) -> str | None:
    """Builds the graph of a model's second token, and computes nothing."""
    model = (
        model if hasattr(type(model).__call__, "unrecorded") else model.get("language_model", model)
    )
    if (stock := getattr(type(model).__call__, "unrecorded", None)) is None:
        return "it is not one of mlx-lm's or mlx-vlm's language models"
    known = recordings.of(model)
    if known.race.winner is Way.IN_PYTHON:
        return "it was faster without, on this Mac"
    library = stock.__module__.partition(".")[0]
    cache = patch_targets.module("models.cache", library).make_prompt_cache(model)
    tokens, token = namespace("mlx").array([[0]]), is_in_a_model.set(True)
    try:
        stock(model, tokens, cache=cache)
        step = Inputs([tokens], cache, [])
        graph, _ = known.graph(model, lambda given, own: stock(model, given[0], cache=own), step)
        recording.is_sharded(graph)
    except NotRecordable as reason:
        return str(reason)
    finally:
        is_in_a_model.reset(token)
    return next(iter(known.refusals.values()), None)
