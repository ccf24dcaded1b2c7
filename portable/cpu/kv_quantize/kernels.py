"""The schema of the C++ kernel that prepares new keys and values, and how a call fills it."""

from pathlib import Path

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import Run
from mlxkernels.ops.kv_quantize.declaration import OP, Inputs, Signature
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.native import Native, bind_call
from mlxkernels.portable.cpu.schema import Schema, integers, tensors

_STORES = "keys.data keys.scales keys.biases values.data values.scales values.biases"
_WORK_FOR_EACH_CHANNEL = 64

FORWARD = Schema(
    "kv_quantize",
    Path(__file__).with_name("forward.cpp"),
    [
        *tensors("k v"),
        *integers("B T Hk D format.bits format.fp8 format.group pairs interleaved mixed threads"),
        *tensors(f"turns centres {_STORES}"),
    ],
)


def _forward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    specs, options = signature.specs, signature.options
    scalars = dict(zip(("B", "T", "Hk", "D"), specs.k.shape, strict=True)) | {
        "format.bits": options.form.bits,
        "format.fp8": options.form.fp8,
        "format.group": options.group,
        "pairs": 0 if specs.turns is None else specs.turns.shape[3],
        "interleaved": options.interleaved,
        "mixed": options.mixed,
        "threads": environment.threads(),
    }
    names = _STORES.split() if options.form.bits else ["keys.data", "values.data"]
    return bind_call(
        *(binding, FORWARD, signature),
        scalars=scalars,
        results=dict(zip(names, signature.results, strict=False)),
        work=_WORK_FOR_EACH_CHANNEL * specs.k.size,
    )


KERNELS = [Native(op=OP, schemas=[FORWARD], bind=_forward)]
