"""The kernels on a real GPU. The tests of the bindings make the same checks on stand-ins."""

import pytest

import mlxkernels as mk
from tests.contract import delta_cases
from tests.contract.cases import CONV, DELTA, SCAN, SSD
from tests.contract.targets import Target


def check_every_recurrence(op, kind):
    variant = "spans" if op is CONV else "sequential"
    op.check_gradients(Target("jax", variant, kind), op.make())


def check_tensor_cores(kind):
    case = delta_cases.make(T=40, dtype="bfloat16", masked=True)
    delta_cases.check(Target("jax", "mma", kind), case)
    delta_cases.check_gradients(Target("jax", "mma", kind), case)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["jax", "mlx"])
def test_on_a_real_gpu(kind):
    if mk.device.current(kind).platform != "cuda":
        pytest.skip(f"{kind} is not on the GPU")
    for op in (DELTA, SCAN, SSD, CONV):
        check_every_recurrence(op, kind)
    check_tensor_cores(kind)
