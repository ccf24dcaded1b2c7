"""The schemas of the causal convolution's C++ kernels, and how a call fills them."""

from pathlib import Path

from mlxkernels.core.arrays import Array, float32
from mlxkernels.core.kernel import Run
from mlxkernels.core.op import Results
from mlxkernels.ops.causal_conv1d.declaration import OP, Inputs, Signature
from mlxkernels.ops.causal_conv1d.reference import parameter_gradients
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.native import (
    Native,
    batch_of,
    bind_call,
    bind_recurrence,
    recurrence_schemas,
)
from mlxkernels.portable.cpu.schema import integers, tensors

_INPUTS = [*integers("C K silu"), *tensors("x weight bias state")]
FORWARD, BACKWARD = recurrence_schemas(Path(__file__).parent, _INPUTS, "dx d_taps d_state")


def _scalars(signature: Signature) -> dict[str, float]:
    C, K = signature.specs.weight.shape
    return batch_of(signature) | {"C": C, "K": K, "silu": signature.options.silu}


def _work(signature: Signature) -> int:
    """Moving an element and its activation cost about as much as 16 taps."""
    return signature.specs.x.size * (signature.specs.weight.shape[1] + 16)


def _forward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    return bind_recurrence(binding, FORWARD, signature, _scalars(signature), _work(signature))


def _backward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    specs, (y, state) = signature.specs, signature.results
    C, K = specs.weight.shape
    kernel = bind_call(
        *(binding, BACKWARD, signature),
        scalars=_scalars(signature),
        cotangents=["dy", "d_new_state"],
        results={"dx": y, "d_taps": float32(specs.sequences, K + 1, C), "d_state": state},
        work=3 * _work(signature),
    )

    def run(inputs: Inputs[Array], cotangents: Results = ()) -> Results:
        dx, d_taps, d_state = kernel(inputs, cotangents)
        return dx, *parameter_gradients(inputs, d_taps), d_state

    return run


KERNELS = [
    Native(op=OP, schemas=[FORWARD], bind=_forward),
    Native(op=OP, direction="backward", schemas=[BACKWARD], bind=_backward),
]
