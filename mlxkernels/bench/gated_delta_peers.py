"""Other libraries' gated delta rules. Changes of layout happen before or after the timed part."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlxkernels.bench.harness import Runner, Skip
from mlxkernels.bench.workload import Workload
from mlxkernels.core import hardware
from mlxkernels.core.arrays import HostArray, namespace


def _on_metal() -> bool:
    return hardware.mlx_platform() == "metal"


def mx_fast(work: Workload) -> Runner:
    mx = namespace("mlx")
    if work.backward or not (_on_metal() and work.arrays[-1].shape[2:] == (128, 128)):
        work.require_room_to_unroll()
    return work.mlx_runner(work.for_mlx(mx.fast.gated_delta_update))


def mlx_lm(work: Workload) -> Runner:
    stock = importlib.import_module("mlx_lm.models.gated_delta")
    if _on_metal() and work.settings.sizes["Dk"] % 32 == 0 and not work.backward:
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
    torch = importlib.import_module("torch")
    model = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    if work.settings.sizes["per_key"]:
        raise Skip("its Qwen3.5 rule takes scalar decay only")
    decoding = work.calls > 1
    rule = (
        model.torch_recurrent_gated_delta_rule if decoding else model.torch_chunk_gated_delta_rule
    )

    def step(*arrays: Any) -> Any:
        with torch.inference_mode():
            return rule(*arrays[:5], initial_state=arrays[5], output_final_state=True)

    q, k, v, gamma, beta, state = (x.astype(np.float32) for x in work.arrays)
    factor = work.settings.sizes["Dk"] ** 0.5  # it always scales by Dk ** -0.5
    arrays = q * factor, k, v, np.log(gamma), beta, _transposed(state)
    *sequence, first = inputs = [torch.from_numpy(x) for x in arrays]
    if not work.backward:
        return work.runner(step, sequence, [first], np.asarray, _transposed)

    dy, d_last = work.cotangents
    cotangents = [torch.from_numpy(x) for x in (dy.astype(np.float32), _transposed(d_last))]

    def train() -> list[Any]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        results = rule(*leaves[:5], initial_state=leaves[5], output_final_state=True)
        return [*results, *torch.autograd.grad(results, leaves, cotangents)]

    def read(results: list[Any]) -> list[Any]:
        y, last, dq, dk, dv, d_log, d_beta, d_first = (x.detach().numpy() for x in results)
        return [
            y,
            _transposed(last),
            dq * factor,
            dk,
            dv,
            d_log / gamma,
            d_beta,
            _transposed(d_first),
        ]

    return Runner(train, read)


def last_key_head(sizes: Mapping[str, int], name: str, x: HostArray) -> HostArray:
    """The part of an array that is compared. The delta rule in float64 is too slow for all."""
    heads = slice(-1 if name in ("q", "k") else -sizes["Hv"] // sizes["Hk"], None)
    return x[-1:, heads] if name == "state" else x[-1:, :, heads]
