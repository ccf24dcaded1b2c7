"""Lets a C++ kernel stand in for a function of MLX or mlx-lm, for the calls that it can take."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.cache.modes import on_trial
from mlxkernels.runtime import plans, registry
from mlxkernels.runtime.call import Call

# A module that imports a stand-in by name keeps it after the patch has been undone.
is_on = False

_HERE = "mlx", "cpu"
# Someone who prefers one of these gets no C++ kernel, so no call is planned for it.
OTHER_BACKENDS = {name.encode() for name in registry.BACKEND_NAMES if name != "jax"}

# It takes the arguments of a stock function, and gives None for a call that it leaves to that.
Ours: TypeAlias = Callable[..., Array | None]


def stand_in(stock: Callable[..., Any], ours: Ours) -> Callable[..., Any]:
    def either(*arguments: Any, **keywords: Any) -> Any:
        result = ours(*arguments, **keywords) if is_on and not on_trial.get() else None
        return stock(*arguments, **keywords) if result is None else result

    return functools.update_wrapper(either, stock, updated=())


def natively(op: AnyOp, inputs: Any, options: Hashable) -> Results | None:
    """The op's results from its C++ kernel, or None if that cannot run this call."""
    if environment.raw_value(b"MLXKERNELS_BACKEND") in OTHER_BACKENDS:
        return None
    try:
        plan = plans.find(Call(op, inputs, options))
    except (TypeError, ValueError):
        return None  # MLX either takes such arguments, or has its own message for them
    signature = plan.signature
    if plan.variant != "native" or plan.prepare or (signature.kind, signature.platform) != _HERE:
        return None
    probe = mlx_probe()
    if not probe.may_be_tracing():
        return plan.untraced(inputs)
    return None if probe.is_shapeless() else plan.run(inputs)


def first(results: Results | None, shape: tuple[int, ...] | None = None) -> Any:
    """The first of any results, in this shape if one is given."""
    if results is None:
        return None
    return results[0] if shape is None else results[0].reshape(shape)


def as_tokens(x: Array) -> Array:
    """`x` as [B, T, channels]."""
    return x if x.ndim == 3 else x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])


def is_rows(x: object) -> bool:
    """Whether this is an array with a last axis."""
    return getattr(x, "ndim", 0) > 0
