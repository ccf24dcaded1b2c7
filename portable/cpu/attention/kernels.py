"""The schemas of attention's C++ kernels, and how a call fills them."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array, Spec
from mlxkernels.core.kernel import Run
from mlxkernels.core.op import Results
from mlxkernels.ops.attention import inputs as attention
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Inputs, Signature
from mlxkernels.portable.cpu.library import Binding, Buffers
from mlxkernels.portable.cpu.native import Native
from mlxkernels.portable.cpu.schema import Schema, integers, reals, tensors

_FOLDER = Path(__file__).parent
_FIELDS = [
    *tensors("table ranges seen shifts bias"),
    *integers("B Tq H D Hk Dv page_size positions format.bits format.fp8 format.group"),
    *integers("heads_first splits threads"),
    *reals("scale softcap"),
    *tensors("q k v k_scales k_biases v_scales v_biases y lse"),
]
FORWARD = Schema("attention", _FOLDER / "forward.cpp", _FIELDS)
BACKWARD = Schema(
    "attention_backward", _FOLDER / "backward.cpp", [*_FIELDS, *tensors("dy d_lse dq dk dv")]
)


def _bind(
    binding: Binding,
    schema: Schema,
    signature: Signature,
    results: Mapping[str, Spec],
    further: Sequence[str] = (),
) -> Run[Inputs[Array]]:
    """The number of keys may differ from call to call, so each call packs the struct anew."""
    specs, options, kind = signature.specs, signature.options, signature.kind
    sizes = attention.sizes_of(specs, options)
    groups = 1 if specs.k_scales is None else specs.k_scales.shape[3]
    fixed = sizes._asdict() | {
        "format.bits": options.form.bits,
        "format.fp8": options.form.fp8,
        "format.group": sizes.D // groups,
        "splits": options.splits,
        "heads_first": options.heads_first,
        "threads": environment.threads(),
        "scale": attention.scale_of(options),
        "softcap": options.softcap,
    }
    given = [name != "ranges" and spec is not None for name, spec in specs._asdict().items()]
    names = [*itertools.compress(specs._fields, given), "ranges", *further]
    invoke = binding.open(schema, Buffers(names, results, in_place={}))
    work_for_each_key = 2 * specs.q.size

    def run(inputs: Inputs[Array], further: Results = ()) -> Results:
        page_size, positions = attention.extent(inputs, options)
        ranges = inputs.ranges
        if ranges is None:
            ranges = attention.whole_ranges(kind, options.window, sizes.B, sizes.Tq, positions)
        packed = schema.pack(fixed | {"page_size": page_size, "positions": positions})
        arrays: list[Any] = [*itertools.compress(inputs, given), ranges, *further]
        return invoke(arrays, packed, work_for_each_key * positions)

    return run


def _forward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    y, lse = signature.results
    return _bind(binding, FORWARD, signature, {"y": y, "lse": lse})


def _backward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    """Only the inputs are kept between the passes, so the output is computed again, in float32."""
    specs, (y, lse) = signature.specs, signature.results
    forward = _bind(binding, FORWARD, signature, {"y": y._replace(dtype="float32"), "lse": lse})
    gradients = {"dq": specs.q, "dk": specs.k, "dv": specs.v}
    backward = _bind(binding, BACKWARD, signature, gradients, ["y", "lse", "dy", "d_lse"])

    def run(inputs: Inputs[Array], cotangents: Results = ()) -> Results:
        return backward(inputs, [*forward(inputs), *cotangents])

    return run


KERNELS = [
    Native(op=OP, schemas=[FORWARD], bind=_forward),
    Native(op=OP, direction="backward", schemas=[FORWARD, BACKWARD], bind=_backward),
]
