"""Where mlx-lm runs SSD: `ssm_update`, which each model imports by name."""

from mlxkernels import _platform
from mlxkernels._arrays import Array, namespace
from mlxkernels.lm import recording, sites
from mlxkernels.ops.ssd import ssd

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
    mx = namespace("mlx")
    if lengths is not None:
        within = mx.arange(dt.shape[1]) < lengths[:, None]
        mask = within if mask is None else mask & within

    def kernel(_: object) -> tuple[Array, Array]:
        stock = sites.module("models.ssm").ssm_update_kernel
        return stock(hidden_states, A_log, B, C, D, dt, dt_bias, state, time_step_limit)

    has_kernel = dt.shape[1] == 1 and state is not None and _platform.of_mlx() == "metal"
    return recording.run(
        *(ssd, {"x": hidden_states, "dt": dt, "B": B, "C": C}, state, mask),
        stock=kernel if has_kernel else None,
        A=-mx.exp(A_log.astype(mx.float32)),
        D=D,
        dt_bias=dt_bias,
        dt_softplus=True,
        dt_limit=time_step_limit,
    )


def find() -> sites.Site:
    home, models = sites.module("models.ssm"), [sites.module(f"models.{m}") for m in _MODELS]
    for name, digest in _DIGESTS.items():
        sites.require_source(home, name, digest)
    for model in models:
        if getattr(model, "ssm_update", None) is not home.ssm_update:
            raise sites.Changed(f"{model.__name__} no longer uses {home.__name__}.ssm_update")
    changes = [(owner, "ssm_update", ssm_update) for owner in (home, *models)]
    return sites.Site("ssm_update runs on mlxkernels.ssd", changes)
