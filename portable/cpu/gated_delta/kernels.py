"""The schemas of the gated delta rule's C++ kernels, and how a call fills them."""

from pathlib import Path

from mlxkernels.core.arrays import Array, float32, namespace
from mlxkernels.core.kernel import Run
from mlxkernels.core.op import Results
from mlxkernels.ops.gated_delta.declaration import OP, Inputs, Signature
from mlxkernels.ops.gated_delta.reference import around_kernel
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.native import (
    Native,
    batch_of,
    bind_call,
    bind_recurrence,
    recurrence_schemas,
)
from mlxkernels.portable.cpu.schema import integers, reals, tensors

_INPUTS = [
    *integers("Hk Hv Dk Dv per_key log_decay qk_l2norm"),
    *reals("scale"),
    *tensors("q k v gamma beta state"),
]
_GRADIENTS = "dq dk dv d_decay d_beta d_state"
FORWARD, BACKWARD = recurrence_schemas(Path(__file__).parent, _INPUTS, _GRADIENTS)


def _scalars(signature: Signature) -> dict[str, float]:
    _, _, Hk, Hv, Dk, Dv = signature.specs.sizes
    sizes = {"Hk": Hk, "Hv": Hv, "Dk": Dk, "Dv": Dv, "per_key": signature.specs.per_key}
    return batch_of(signature) | sizes | signature.options._asdict()


def _work(signature: Signature) -> int:
    return 3 * signature.specs.v.size * signature.specs.k.shape[3]


def _forward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    return bind_recurrence(binding, FORWARD, signature, _scalars(signature), _work(signature))


def _backward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    specs, (y, state), xp = signature.specs, signature.results, namespace(signature.kind)
    keys, gamma, beta = (float32(*x.shape) for x in (specs.k, specs.gamma, specs.beta))
    kernel = bind_call(
        *(binding, BACKWARD, signature),
        scalars=_scalars(signature) | {"qk_l2norm": False},
        cotangents=["dy", "d_new_state"],
        results=dict(zip(_GRADIENTS.split(), (keys, keys, y, gamma, beta, state), strict=True)),
        work=4 * _work(signature),
    )

    def run(inputs: Inputs[Array], cotangents: Results = ()) -> Results:
        return around_kernel(xp, inputs, signature.options, lambda bare: kernel(bare, cotangents))

    return run


KERNELS = [
    Native(op=OP, schemas=[FORWARD], bind=_forward),
    Native(op=OP, direction="backward", schemas=[BACKWARD], bind=_backward),
]
