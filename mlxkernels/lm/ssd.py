"""Where mlx-lm runs SSD: `ssm_update`, which each model imports by name.

The layers that we know are replaced whole. Replacing that function reaches any other.
"""

import functools

from mlxkernels.algorithms import ssd
from mlxkernels.algorithms.layers.common import decay_rates
from mlxkernels.algorithms.mamba import Inputs, Options
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm import patch_targets, rivals
from mlxkernels.ops.ssd import checked_limits
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call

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
    A = decay_rates(namespace("mlx"), A_log)
    inputs = Inputs(hidden_states, dt, A, B, C, D, None, dt_bias, state, mask)
    options = Options(True, *limits_of(*time_step_limit))
    y, last = dispatch.run(Call(ssd.OP, inputs, options, rivals=rivals.rows))
    return y, last


def within_lengths(mask: Array | None, lengths: Array, T: int) -> Array:
    """The mask, less the padding that follows each row's length."""
    within = namespace("mlx").arange(T) < lengths[:, None]
    return within if mask is None else mask & within


@functools.lru_cache(maxsize=16)
def limits_of(*pair: float) -> tuple[float, float]:
    """The least and the greatest time step, checked once."""
    return checked_limits(pair)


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
