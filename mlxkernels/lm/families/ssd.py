"""Where mlx-lm and mlx-vlm run SSD: `ssm_update`.

The layers that we know are replaced whole. Replacing that function reaches any other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.op import Results
from mlxkernels.lm.cache.layer_call import within_lengths
from mlxkernels.lm.cache.modes import on_trial
from mlxkernels.lm.families import upstream
from mlxkernels.lm.patching import patch_targets, trial
from mlxkernels.lm.patching.patch_targets import Finder, Site
from mlxkernels.ops.common.mamba import Inputs, Options
from mlxkernels.ops.layers.common import decay_rates
from mlxkernels.ops.ssd import declaration as ssd
from mlxkernels.ops.ssd.api import checked_limits
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call

DEFAULT_LIMITS = 0.001, 100.0  # of the time step, in both libraries
_NAME = "ssm_update"


def _as_call(
    hidden_states: Array,
    A_log: Array,
    B: Array,
    C: Array,
    D: Array,
    dt: Array,
    dt_bias: Array,
    state: Array | None = None,
    time_step_limit: tuple[float, float] = DEFAULT_LIMITS,
    mask: Array | None = None,
    lengths: Array | None = None,
) -> Call[Inputs[Array], Options]:
    """It has the parameters of the stock function."""
    if lengths is not None:
        mask = within_lengths(mask, lengths, dt.shape[1])
    A = decay_rates(namespace("mlx"), A_log)
    inputs = Inputs(hidden_states, dt, A, B, C, D, None, dt_bias, state, mask)
    return Call(ssd.OP, inputs, Options(True, *limits_of(*time_step_limit)))


def _update(
    library: upstream.Library, stock: Callable[..., Results], *args: Any, **kwargs: Any
) -> Results:
    if on_trial.get():
        return stock(*args, **kwargs)
    return dispatch.run(_as_call(*args, **kwargs)._replace(upstream=library))


@functools.lru_cache(maxsize=16)
def limits_of(*pair: float) -> tuple[float, float]:
    """The least and the greatest time step, checked once."""
    return checked_limits(pair)


def _require_same_scan(title: str, stock: Callable[..., Results]) -> None:
    mx = namespace("mlx")
    with trial.trying(title) as random:
        A_log, D = trial.noise(random, 4) - 3, trial.noise(random, 4)
        dt_bias = mx.array([-12.0, -2.0, 1.0, 150.0])  # the first and the last meet the limits

        def draw(T: int, rows: int = 1) -> list[Array]:
            x, dt = trial.noise(random, rows, T, 4, 8), trial.noise(random, rows, T, 4)
            B, C = (trial.noise(random, rows, T, 2, 32) for _ in range(2))
            return [x, A_log, B, C, D, dt, dt_bias, trial.noise(random, rows, 4, 8, 32)]

        def ours(arrays: Sequence[Any]) -> Results:
            call = _as_call(*arrays)
            return ssd.OP.definition(mx, call.inputs, call.options)

        for arrays in (draw(1, 2), draw(3, 2)):
            trial.require_same(stock(*arrays), ours(arrays))
        trial.require_same_in_depth(stock, lambda arrays: stock(*arrays), ours, draw)


def _find(library: upstream.Library) -> Site:
    module = patch_targets.module("models.ssm", library.package)
    patch_targets.require_parameters(module, _NAME, patch_targets.parameter_names(_as_call))
    _require_same_scan(f"{module.__name__}.{_NAME}", getattr(module, _NAME))
    changes = patch_targets.in_place(module, _NAME, functools.partial(_update, library))
    return Site(f"{module.__name__}: {_NAME} runs on mlxkernels.ssd", changes)


FINDERS = [
    Finder(f"{library.package}.models.ssm", functools.partial(_find, library))
    for library in (upstream.Library.LM, upstream.Library.VLM)
]
