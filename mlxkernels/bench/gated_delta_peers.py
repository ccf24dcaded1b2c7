"""Other libraries' gated delta rules. Changes of layout happen before or after the timed part."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlxkernels.bench.harness import Runner, Skip
from mlxkernels.bench.variants import on_metal
from mlxkernels.bench.workload import Workload, torch_tensor
from mlxkernels.core.arrays import HostArray, namespace


def mx_fast(work: Workload) -> Runner:
    mx = namespace("mlx")
    if work.backward or not (on_metal() and work.arrays[-1].shape[2:] == (128, 128)):
        work.require_room_to_unroll()
    return work.mlx_runner(work.for_mlx(mx.fast.gated_delta_update))


def mlx_lm(work: Workload) -> Runner:
    stock = importlib.import_module("mlx_lm.models.gated_delta")
    if on_metal() and work.settings.sizes["Dk"] % 32 == 0 and not work.backward:
        return work.mlx_runner(stock.gated_delta_kernel)
    work.require_room_to_unroll()
    return work.mlx_runner(work.for_mlx(stock.gated_delta_ops))


def _transposed(state: Any) -> HostArray:
    return np.ascontiguousarray(np.asarray(state).swapaxes(-1, -2))


def onnxruntime(work: Workload) -> Runner:
    runtime, onnx = map(importlib.import_module, ("onnxruntime", "onnx"))
    B, Hk, Hv, Dv = (work.settings.sizes[name] for name in ("B", "Hk", "Hv", "Dv"))
    if work.backward:
        raise Skip("it has no backward pass")
    if work.settings.dtype != "float32":
        raise Skip("its CPU kernel takes float32 only")
    names, outputs, make = ["q", "k", "v", "state", "decay", "beta"], ["y", "next"], onnx.helper
    attributes = {"q_num_heads": Hv, "kv_num_heads": Hv, "update_rule": "gated_delta", "scale": 1.0}
    graph = make.make_graph(
        [make.make_node("LinearAttention", names, outputs, domain="com.microsoft", **attributes)],
        "gated_delta",
        *(
            [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in group]
            for group in (names, outputs)
        ),
    )
    opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(graph, opset_imports=opsets, ir_version=10)
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def step(q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any) -> Any:
        return session.run(None, dict(zip(names, (q, k, v, state, decay, beta), strict=True)))

    q, k, v, gamma, beta, state = work.arrays
    q, k = (np.repeat(x, Hv // Hk, axis=2) for x in (q, k))
    sequence = [x.reshape(*x.shape[:2], -1) for x in (q, k, v, np.log(gamma), beta)]
    return work.runner(
        step, sequence, [_transposed(state)], lambda y: y.reshape(B, -1, Hv, Dv), _transposed
    )


def transformers(work: Workload) -> Runner:
    model = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    rules = model.torch_recurrent_gated_delta_rule, model.torch_chunk_gated_delta_rule
    return _in_torch(work, *rules, device="cpu", dtype="float32")


def flash_linear_attention(work: Workload) -> Runner:
    if not importlib.import_module("torch").cuda.is_available():
        raise Skip("PyTorch finds no NVIDIA GPU")
    fla = importlib.import_module("fla.ops.gated_delta_rule")
    rules = fla.fused_recurrent_gated_delta_rule, fla.chunk_gated_delta_rule
    return _in_torch(work, *rules, device="cuda", dtype=work.settings.dtype)


def _in_torch(
    work: Workload,
    by_token: Callable[..., Any],
    by_chunk: Callable[..., Any],
    device: str,
    dtype: str,
) -> Runner:
    """Both rules have flash-linear-attention's arguments. `dtype` is that of q, k and v."""
    torch = importlib.import_module("torch")
    if work.settings.sizes["per_key"]:
        raise Skip("its Qwen3.5 rule takes scalar decay only")
    rule = by_token if work.calls > 1 else by_chunk
    tensor = functools.partial(torch_tensor, device=device)

    def call(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
        return rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)

    def read(x: Any) -> HostArray:
        return x.detach().float().cpu().numpy()

    def wait(results: object) -> None:
        getattr(torch, device).synchronize()

    q, k, v, gamma, beta, state = (x.astype(np.float32) for x in work.arrays)
    factor = work.settings.sizes["Dk"] ** 0.5  # it scales by Dk ** -0.5
    inputs = [tensor(x, dtype) for x in (q * factor, k, v)]
    inputs += map(tensor, (np.log(gamma), beta, _transposed(state)))
    if not work.backward:
        step = torch.inference_mode()(call)
        return work.runner(step, inputs[:5], inputs[5:], read, lambda x: _transposed(read(x)), wait)

    dy, d_last = work.cotangents
    cotangents = [tensor(dy, dtype), tensor(_transposed(d_last))]

    def train() -> list[Any]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        results = call(*leaves)
        gradients = torch.autograd.grad(results, leaves, cotangents)
        wait(gradients)
        return [*results, *gradients]

    def read_all(results: list[Any]) -> list[HostArray]:
        y, last, dq, dk, dv, d_log, d_beta, d_first = map(read, results)
        gradients = dq * factor, dk, dv, d_log / gamma, d_beta, _transposed(d_first)
        return [y, _transposed(last), *gradients]

    return Runner(train, read_all)


def last_key_head(sizes: Mapping[str, int], name: str, x: HostArray) -> HostArray:
    """The part of an array that is compared. The delta rule in float64 is too slow for all."""
    heads = slice(-1 if name in ("q", "k") else -sizes["Hv"] // sizes["Hk"], None)
    return x[-1:, heads] if name == "state" else x[-1:, :, heads]
