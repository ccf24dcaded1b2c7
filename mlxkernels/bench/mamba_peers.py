"""Other libraries' Mamba scans and convolutions, without the projections around them."""

import importlib
import types
from typing import Any

from mlxkernels.bench.harness import Runner, Skip
from mlxkernels.bench.workload import Workload, torch_tensor
from mlxkernels.core.arrays import Array, namespace


def mlx_lm_scan(work: Workload) -> Runner:
    """mlx-lm's own step, in the loop that its layer runs."""
    mx, step = (
        namespace("mlx"),
        importlib.import_module("mlx_lm.models.mamba").MambaBlock.ssm_step,
    )
    work.require_room_to_unroll()

    def scan(x: Array, dt: Array, B: Array, C: Array, A: Array, D: Array, state: Array) -> Any:
        projected, outputs = mx.concatenate([dt, B, C], axis=2), []
        sizes = {"time_step_rank": dt.shape[2], "ssm_state_size": B.shape[2]}
        layer = types.SimpleNamespace(D=D, use_bcdt_rms=False, dt_proj=lambda dt: dt, **sizes)
        for t in range(x.shape[1]):
            layer.x_proj = lambda _, t=t: projected[:, t]
            y, state = step(layer, x[:, t], A, state)
            outputs.append(y)
        return mx.stack(outputs, axis=1), state

    return work.mlx_runner(work.for_mlx(scan))


def mlx_lm_ssd(work: Workload) -> Runner:
    mx, update = namespace("mlx"), importlib.import_module("mlx_lm.models.ssm").ssm_update
    bias = mx.zeros(work.settings.sizes["H"])

    def ssd(x: Array, dt: Array, B: Array, C: Array, A: Array, D: Array, state: Array) -> Any:
        return update(x, mx.log(-A), B, C, D, dt, bias, state)

    return work.mlx_runner(work.for_mlx(ssd))


def mlx_lm_conv(work: Workload) -> Runner:
    sizes, kimi = work.settings.sizes, importlib.import_module("mlx_lm.models.kimi_linear")
    layer = kimi.ShortConv1d(sizes["C"], sizes["K"])

    def convolve(x: Array, weight: Array, state: Array) -> Any:
        layer.conv.weight = weight[..., None]
        return layer(x, state, None, None)

    return work.mlx_runner(work.for_mlx(convolve))


def transformers_ssd(work: Workload) -> Runner:
    torch = importlib.import_module("torch")
    model = importlib.import_module("transformers.models.mamba2.modeling_mamba2")
    if work.backward or work.calls > 1:
        raise Skip("only its prefill is timed")
    x, dt, B, C, A, D, state = map(torch_tensor, work.arrays)
    options = {"D": D, "initial_states": state, "dt_softplus": True, "return_final_states": True}
    run = torch.inference_mode()(lambda: model.mamba2_chunk_scan(x, dt, A, B, C, 64, **options))
    return Runner(run, lambda results: [x.numpy() for x in results])
