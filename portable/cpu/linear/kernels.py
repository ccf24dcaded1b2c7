"""The schemas of the linear C++ kernels, and how a call fills them."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.kernel import DIRECTIONS, Run
from mlxkernels.core.op import Results
from mlxkernels.ops.linear import declaration as linear
from mlxkernels.ops.linear.declaration import OP, Inputs, Options, Signature
from mlxkernels.ops.linear.weights import MODES
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.native import Native, bind_call
from mlxkernels.portable.cpu.schema import Field, Schema, integers, tensors

_FOLDER = Path(__file__).parent
_FIELDS = [
    *integers("B T N K experts group threads transposed rough eight_bits"),
    *tensors("x weight scales biases bias indices residual y"),
]
DENSE = Schema("linear", _FOLDER / "dense.cpp", _FIELDS)


def quantized_schemas(
    name: str, source: Path, fields: Sequence[Field], codes: Iterable[tuple[str, int]]
) -> dict[tuple[str, int], Schema]:
    """A kernel for each mode and width of codes. Each is built only when a weight needs it."""
    schemas = {}
    for mode, bits in codes:
        macros, linked = [f"MK_MODE={mode}", f"MK_BITS={bits}"], [_FOLDER / "coded.cpp"]
        schemas[mode, bits] = Schema(f"{name}_{mode}_{bits}", source, fields, macros, linked)
    return schemas


_CODES = [(mode, bits) for mode, (widths, _) in MODES.items() for bits in widths]
QUANTIZED = quantized_schemas("linear", _FOLDER / "quantized.cpp", _FIELDS, _CODES)


def _schema_of(options: Options) -> Schema:
    return DENSE if options.layout is None else QUANTIZED[options.layout[:2]]


def _needs(signature: Signature) -> Sequence[Schema]:
    """A weight's gradient is a dense product."""
    own = _schema_of(signature.options)
    return [own] if signature.direction == "forward" else [own, DENSE]


def _forward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    specs, options, (y,) = signature.specs, signature.options, signature.results
    scalars = dict(zip("BTK", specs.x.shape, strict=True)) | {
        "N": y.shape[2],
        "experts": 1 if specs.indices is None else specs.weight.shape[0],
        "group": 0 if options.layout is None else options.layout.group,
        "threads": environment.threads(),
        "transposed": options.transposed,
        "rough": options.rough,
        "eight_bits": options.eight_bits,
    }
    work = y.size * scalars["K"] // 8  # its multiply-adds are that much faster than a recurrence's
    schema = _schema_of(options)
    return bind_call(binding, schema, signature, scalars=scalars, results={"y": y}, work=work)


def _backward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    def product(inputs: Inputs[Array], options: Options) -> Array:
        related = dataclasses.replace(signature, specs=OP.specs_of(inputs), options=options)
        return _forward(binding, related)(inputs)[0]

    def run(inputs: Inputs[Array], cotangents: Results = ()) -> Results:
        xp = namespace(signature.kind)
        return linear.gradients(xp, product, inputs, signature.options, cotangents[0])

    return run


KERNELS = [
    Native(
        op=OP,
        direction=direction,
        schemas=[DENSE, *QUANTIZED.values()],
        needs=_needs,
        bind=bind,
    )
    for direction, bind in zip(DIRECTIONS, (_forward, _backward), strict=True)
]
