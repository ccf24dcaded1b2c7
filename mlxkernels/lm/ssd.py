"""Where mlx-lm runs SSD: `ssm_update`, which each model imports by name."""

import functools
from typing import Any

from mlxkernels.algorithms import ssd
from mlxkernels.algorithms.mamba import Inputs, Options
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.op import Results
from mlxkernels.lm import patch_targets
from mlxkernels.ops.ssd import checked_limits
from mlxkernels.rollback import recording
from mlxkernels.rollback.steps import decay_rates

_MODELS = ("mamba2", "falcon_h1", "granitemoehybrid", "nemotron_h", "plamo2")
_DIGESTS = {"compute_dt": "926694a3", "ssm_attn": "c9934c92", "ssm_update": "cc18ee68"}


def ssm_update(
    hidden_states: Array,
    A_log: Array,
    B: Array,
    C: Array,
    D: Array,
    dt: Array,
    dt_bias: Array,
    state: Array | None = None,
    time_step_limit: tuple[float, float] = (0.001, 100.0),
    mask: Array | None = None,
    lengths: Array | None = None,
) -> tuple[Array, Array]:
    if lengths is not None:
        mask = within_lengths(mask, lengths, dt.shape[1])
    return gated_update(hidden_states, A_log, B, C, D, dt, dt_bias, state, time_step_limit, mask)


def within_lengths(mask: Array | None, lengths: Array, T: int) -> Array:
    """The mask, less the padding that follows each row's length."""
    within = namespace("mlx").arange(T) < lengths[:, None]
    return within if mask is None else mask & within


def gated_update(
    x: Array,
    A_log: Array,
    B: Array,
    C: Array,
    D: Array,
    dt: Array,
    dt_bias: Array,
    state: Array | None,
    limits: tuple[float, float],
    mask: Array | None,
    z: Array | None = None,
) -> tuple[Any, Any]:
    """mlx-lm's update, and then the gate `z` if there is one."""
    inputs = Inputs(x, dt, decay_rates(A_log), B, C, D, z, dt_bias, state, mask)
    has_kernel = state is not None and dt.shape[1] == 1
    stock = functools.partial(_stock_kernel, A_log, limits) if has_kernel else None
    return recording.run(ssd.OP, inputs, _options(*limits), stock)


def _stock_kernel(A_log: Array, limits: tuple[float, float], inputs: Inputs[Array]) -> Results:
    x, dt, _, B, C, D, z, dt_bias, state, _, _ = inputs
    kernel = patch_targets.module("models.ssm").ssm_update_kernel
    y, state = kernel(x, A_log, B, C, D, dt, dt_bias, state, limits)
    return y if z is None else patch_targets.module("models.activations").swiglu(z, y), state


@functools.lru_cache(maxsize=16)
def _options(*limits: float) -> Options:
    return Options(True, *checked_limits(limits))


def find() -> patch_targets.Site:
    home, models = (
        patch_targets.module("models.ssm"),
        [patch_targets.module(f"models.{m}") for m in _MODELS],
    )
    for name, digest in _DIGESTS.items():
        patch_targets.require_source(home, name, digest)
    for model in models:
        if getattr(model, "ssm_update", None) is not home.ssm_update:
            raise patch_targets.Changed(
                f"{model.__name__} no longer uses {home.__name__}.ssm_update"
            )
    changes = [(owner, "ssm_update", ssm_update) for owner in (home, *models)]
    return patch_targets.Site("ssm_update runs on mlxkernels.ssd", changes)
