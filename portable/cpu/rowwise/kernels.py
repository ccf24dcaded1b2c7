"""The schemas of the row-wise C++ kernels, and how a call fills them."""

import dataclasses
from pathlib import Path
from typing import Any

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array, float32, namespace
from mlxkernels.core.kernel import DIRECTIONS, AnySignature, Run
from mlxkernels.core.op import Results
from mlxkernels.ops.rowwise import embedding, logsumexp, norm, rope, sampling
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.native import Native, bind_call
from mlxkernels.portable.cpu.schema import Schema, integers, reals, tensors

_WORK = 16  # moving a number and taking its exponential cost about so many multiply-adds

_FOLDER = Path(__file__).parent
NORM = Schema(
    "gated_norm",
    _FOLDER / "norm.cpp",
    [
        *integers("B T H D has_heads weight_by_head has_norm centered function threads"),
        *reals("eps"),
        *tensors("x z weight bias dy y dx dz"),
    ],
)
ROPE = Schema(
    "rope",
    _FOLDER / "rope.cpp",
    [
        *integers("B H T D dims traditional offset_by_row threads"),
        *reals("base scale"),
        *tensors("x offset periods y"),
    ],
)
LOGSUMEXP = Schema(
    "logsumexp",
    _FOLDER / "logsumexp.cpp",
    [*integers("B T V threads"), *tensors("x targets dy y dx")],
)
SAMPLING = Schema(
    "sampling",
    _FOLDER / "sampling.cpp",
    [
        *integers("B T V number threads"),
        *reals("mass temperature"),
        *tensors("x uniform kept token"),
    ],
)

EMBEDDING = Schema(
    "embedding",
    _FOLDER / "embedding.cpp",
    [*integers("B T V D bits group threads"), *tensors("x weight scales biases y")],
)


def _bind(
    binding: Binding, schema: Schema, signature: AnySignature, scalars: dict[str, Any], **rest: Any
) -> Run[Any]:
    scalars = scalars | {"threads": environment.threads()}
    work = _WORK * signature.specs.x.size
    return bind_call(binding, schema, signature, scalars=scalars, work=work, **rest)


def _norm_scalars(signature: norm.Signature) -> dict[str, Any]:
    (x, z, weight, _), options = signature.specs, signature.options
    function = options.activation if z is None else options.gate
    return {
        "B": x.shape[0],
        "T": x.shape[1],
        "H": x.shape[2] if x.ndim == 4 else 1,
        "D": x.shape[-1],
        "has_heads": x.ndim == 4,
        "weight_by_head": weight is not None and weight.ndim == 2,
        "has_norm": options.eps is not None,
        "centered": options.centered,
        "function": -1 if function is None else norm.FUNCTIONS.index(function),
        "eps": options.eps or 0.0,
    }


def _norm(binding: Binding, signature: norm.Signature) -> Run[norm.Inputs[Array]]:
    results = {"y": signature.results[0]}
    return _bind(binding, NORM, signature, _norm_scalars(signature), results=results)


def _norm_backward(binding: Binding, signature: norm.Signature) -> Run[norm.Inputs[Array]]:
    """The weight's gradient comes from a call of its own, which a frozen weight never runs."""
    specs, xp = signature.specs, namespace(signature.kind)
    results = {"dx": specs.x} if specs.z is None else {"dx": specs.x, "dz": specs.z}
    kernel = _bind(
        binding, NORM, signature, _norm_scalars(signature), results=results, cotangents=["dy"]
    )
    bare = dataclasses.replace(signature, specs=specs._replace(weight=None, bias=None))
    without_weight = _bind(
        binding, NORM, bare, _norm_scalars(bare), results={"y": float32(*specs.x.shape)}
    )

    def total(shares: Array, like: Array) -> Array:
        return shares.reshape(-1, *like.shape).sum(axis=0).astype(like.dtype)

    def run(inputs: norm.Inputs[Array], cotangents: Results = ()) -> Results:
        gradients, (dy,) = list(kernel(inputs, cotangents)), cotangents
        if inputs.weight is not None:
            gradients.append(total(without_weight(inputs)[0] * dy, inputs.weight))
        if inputs.bias is not None:
            gradients.append(total(dy.astype(xp.float32), inputs.bias))
        return gradients

    return run


def _rope(binding: Binding, signature: rope.Signature) -> Run[rope.Inputs[Array]]:
    """The gradient is the cotangent, turned back."""
    specs, options, is_backward = (
        signature.specs,
        signature.options,
        signature.direction != "forward",
    )
    scalars = dict(zip("BHTD", specs.x.shape, strict=True)) | options._asdict()
    scalars |= {
        "offset_by_row": specs.offset.size > 1,
        "base": options.base or 0.0,
        "scale": -options.scale if is_backward else options.scale,
    }
    kernel = _bind(binding, ROPE, signature, scalars, results={"y": specs.x})

    def backward(inputs: rope.Inputs[Array], cotangents: Results = ()) -> Results:
        return kernel(inputs._replace(x=cotangents[0]))

    return backward if is_backward else kernel


def _sizes_of_logits(signature: AnySignature) -> dict[str, Any]:
    return dict(zip("BTV", signature.specs.x.shape, strict=True))


def _logsumexp(binding: Binding, signature: logsumexp.Signature) -> Run[logsumexp.Inputs[Array]]:
    sizes = _sizes_of_logits(signature)
    if signature.direction == "forward":
        return _bind(binding, LOGSUMEXP, signature, sizes, results={"y": signature.results[0]})
    results = {"dx": signature.specs.x}
    return _bind(binding, LOGSUMEXP, signature, sizes, results=results, cotangents=["dy"])


def _keep_top(binding: Binding, signature: AnySignature) -> Run[sampling.Logits[Array]]:
    scalars = _sizes_of_logits(signature) | signature.options._asdict() | {"temperature": 1.0}
    return _bind(binding, SAMPLING, signature, scalars, results={"kept": signature.specs.x})


def _pick(binding: Binding, signature: AnySignature) -> Run[sampling.Draws[Array]]:
    scalars = _sizes_of_logits(signature) | sampling.Top()._asdict()
    scalars["temperature"] = signature.options
    return _bind(binding, SAMPLING, signature, scalars, results={"token": signature.results[0]})


def _embedding(binding: Binding, signature: embedding.Signature) -> Run[embedding.Inputs[Array]]:
    (y,), layout = signature.results, signature.options
    scalars = dict(zip("BTD", y.shape, strict=True)) | {
        "V": signature.specs.weight.shape[0],
        "bits": layout.bits if layout else 0,
        "group": layout.group if layout else 0,
    }
    return _bind(binding, EMBEDDING, signature, scalars, results={"y": y})


KERNELS: list[Native[Any, Any, Any]] = [
    Native(op=norm.OP, schemas=[NORM], bind=_norm),
    Native(op=norm.OP, direction="backward", schemas=[NORM], bind=_norm_backward),
    *(Native(op=rope.OP, direction=way, schemas=[ROPE], bind=_rope) for way in DIRECTIONS),
    *(
        Native(op=logsumexp.OP, direction=way, schemas=[LOGSUMEXP], bind=_logsumexp)
        for way in DIRECTIONS
    ),
    Native(op=sampling.KEEP_TOP, schemas=[SAMPLING], bind=_keep_top),
    Native(op=sampling.PICK, schemas=[SAMPLING], bind=_pick),
    Native(op=embedding.OP, schemas=[EMBEDDING], bind=_embedding),
]
