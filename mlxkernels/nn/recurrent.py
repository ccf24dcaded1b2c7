"""`mk.nn.Recurrent`: carries the states of a layer's ops in its cache."""

import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mlxkernels.core.arrays import Array
from mlxkernels.core.op import Role
from mlxkernels.kv.layer_cache import AttentionCache
from mlxkernels.lm.cache import caches
from mlxkernels.lm.cache.history import Translation
from mlxkernels.lm.cache.layer_call import MOST_STATES, LayerCall
from mlxkernels.lm.cache.modes import packed_offsets, set_to
from mlxkernels.nn.layer import Layer
from mlxkernels.ops.explain import PUBLIC, call_of
from mlxkernels.runtime import registry


class Run(Protocol):
    def __call__(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> mx.array: ...


class Recurrent(Layer):
    """The base of a recurrent layer. Write its `mix`.

    It then takes masks and packed sequences. Under `mk.patch()` its cache also rolls back, and so
    serves speculation and prefix reuse.

    Args:
        dims: The size of a token.
        states: How many times `mix` calls `run`.
    """

    def __init__(self, dims: int, *, states: int) -> None:
        super().__init__(dims)
        self._states = self._check.count("states", states, 1, MOST_STATES)

    def mix(self, x: mx.array, run: Run) -> mx.array:
        """The layer's output for `x`. Both are `[B, T, dims]`.

        `run(op, *args, **kwargs)` calls one of the recurrent ops, such as `mk.ssd`, and gives its
        `y`. It supplies the op's state, mask and `cu_seqlens`. Every call of `mix` must run the
        same ops in the same order, and all else in it must treat each token by itself.
        """
        raise NotImplementedError(f"[{type(self).__name__}] It has no mix(x, run).")

    def make_cache(self) -> Any:
        """mlx-lm's `ArraysCache`, which rolls back under `mk.patch()`. Without mlx-lm, a list."""
        try:
            cache = importlib.import_module("mlx_lm.models.cache").ArraysCache(self._states)
        except ImportError:
            return [None] * self._states
        caches.adopt(cache)
        return cache

    def _forward(
        self, x: mx.array, mask: mx.array | None, cache: Any, offsets: mx.array | None
    ) -> mx.array:
        if isinstance(cache, AttentionCache):
            raise self._wrong_cache(cache)
        if mask is None and hasattr(cache, "make_mask"):
            mask = cache.make_mask(x.shape[1])
        mask = copy.copy(mask)  # the cache logs it, and the caller may edit it afterwards
        if mask is not None and cache is None:  # or a NaN would reach the projections' gradients
            x = mx.where(mask[..., None], x, 0)
        if offsets is None:
            return self._mix(x, mask, cache)
        with set_to(packed_offsets, offsets):
            return self._mix(x, mask, cache)

    def _mix(self, x: mx.array, mask: mx.array | None, cache: Any) -> Any:
        if cache is not None and len(getattr(cache, "cache", cache)) != self._states:
            raise self._wrong_cache(cache)
        runner = _Runner(self, LayerCall(self, x, mask, cache), x.shape[:2])
        y = self.mix(x, runner)
        if runner.count < self._states:
            raise self._check.value_error(
                f"mix calls run {runner.count} times, but the layer has states={self._states}."
            )
        runner.call.finish()
        return y if mask is None else mx.where(mask[..., None], y, 0)


class _Runner:
    """The `run` of one call of a layer."""

    def __init__(self, layer: Recurrent, call: LayerCall, tokens: tuple[int, ...]) -> None:
        self.call, self.count = call, 0
        self._check, self._states, self._tokens = layer._check, layer._states, tokens

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> mx.array:
        if (name := getattr(function, "__name__", function)) not in _recurrent_ops():
            expected = ", ".join(f"mk.{name}" for name in _recurrent_ops())
            raise self._check.value_error(f"run was given {name!r}; expected one of {expected}.")
        op, inputs, options, backend, variant, states_at, *_ = call_of(function, *args, **kwargs)
        arrays = {op.argument(name): x for name, x in inputs._asdict().items() if x is not None}
        if others := [name for name, x in arrays.items() if not isinstance(x, mx.array)]:
            raise self._check.type_error(f"{op.name}'s {others[0]} is no MLX array.")
        supplied = op.given(inputs, Role.STATE, Role.MASK, Role.OFFSETS)
        if supplied or any(x is not None for x in (backend, variant, states_at)):
            raise self._check.value_error(
                "run takes no initial_state, mask, cu_seqlens, states_at, backend or chunk_size."
            )
        tokens, parameters = op.given(inputs, Role.TOKENS), op.given(inputs, Role.PARAMETER)
        if (found := op.first(inputs, Role.TOKENS).shape[:2]) != self._tokens:
            raise self._check.value_error(
                f"{op.name} was given {found} rows and tokens; expected those of x, {self._tokens}."
            )
        self.count += 1
        if self.count > self._states:
            raise self._check.value_error(
                f"mix calls run more than its states={self._states} times."
            )
        names = *tokens, *parameters, *op.states, *op.declared(Role.MASK)
        translation = Translation(_ByName(op.name, names), _unchanged)
        # The cache logs these. A second handle keeps its value when the first is edited in place.
        logged = list(map(copy.copy, tokens.values()))
        y: mx.array = self.call.run(op, options, logged, [*parameters.values()], translation)
        return y


@dataclass(frozen=True)
class _ByName:
    """Makes an op's inputs of arrays in another order. A cache that holds it can be copied."""

    op: str
    names: tuple[str, ...]

    def __call__(self, *arrays: Array | None) -> Any:
        return registry.op(self.op).record(**dict(zip(self.names, arrays, strict=True)))


def _unchanged(state: Array) -> Array:
    return state


def _recurrent_ops() -> list[str]:
    return [op.name for op in registry.OPS if op.states and op.name in PUBLIC]
