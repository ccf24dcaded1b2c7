"""MLX's own product and norm, which a GPU runs well and which bring their own derivatives."""

from typing import Any

import mlx.core as mx

from mlxkernels.core.arrays import Array, cast
from mlxkernels.core.kernel import AnySignature, Kernel, Run
from mlxkernels.core.op import Results
from mlxkernels.ops.layers import common
from mlxkernels.ops.linear import declaration as linear
from mlxkernels.ops.rowwise import norm


def _needs_a_gpu(signature: AnySignature) -> str | None:
    return "on a CPU, MLX's own kernel is slow" if signature.platform == "cpu" else None


def _linear_refusal(signature: linear.Signature) -> str | None:
    specs = signature.specs
    if specs.indices is not None or specs.residual is not None:
        return "MLX's product lacks an option of this call"
    return _needs_a_gpu(signature)


def _bind_linear(signature: linear.Signature) -> Run[Any]:
    layout, transposed, dtype, _ = signature.options
    settings: dict[str, Any] = {"transpose": not transposed}
    if layout is not None:
        settings |= {"group_size": layout.group, "bits": layout.bits, "mode": layout.mode}

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        x, weight, scales, biases, bias, _, _ = inputs
        if layout is None:
            matrix = weight if transposed else weight.T
            y = x @ matrix if bias is None else mx.addmm(bias, x, matrix)
        else:
            y = mx.quantized_matmul(x, weight, scales, biases, **settings)
            y = y if bias is None else y + bias
        return [y if dtype is None else cast(mx, y, dtype)]

    return run


def _norm_refusal(signature: norm.Signature) -> str | None:
    options = signature.options
    is_plain = signature.specs.bias is None and not (options.centered or options.activation)
    if not is_plain or options.gate not in ("silu", "sigmoid"):
        return "MLX's RMS norm lacks an option of this call"
    return _needs_a_gpu(signature)


def _bind_norm(signature: norm.Signature) -> Run[norm.Inputs[Array]]:
    options, (result,) = signature.options, signature.results

    def run(inputs: norm.Inputs[Array], cotangents: Results = ()) -> Results:
        y, z, weight, _ = inputs
        if options.eps is not None and weight is not None and weight.ndim == 1:
            y, weight = common.rms_norm(mx, y, weight, options.eps), None
        elif options.eps is not None:
            y = common.rms_norm(mx, y, None, options.eps)
        if weight is not None:
            y = y * weight
        if z is not None:
            y = common.elementwise(mx, common.gated)(y, z, options.gate == "silu")
        return [cast(mx, y, result.dtype)]

    return run


KERNELS: list[Kernel[Any, Any, Any]] = [
    Kernel(
        op=op,
        variant="fused",
        summary=summary,
        supports=supports,
        bind=bind,
        goes_first=True,
        has_own_rules=True,
    )
    for op, summary, supports, bind in (
        (linear.OP, "MLX's own product", _linear_refusal, _bind_linear),
        (norm.OP, "mx.fast.rms_norm", _norm_refusal, _bind_norm),
    )
]
