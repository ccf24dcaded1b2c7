"""The kernels on a real GPU. The tests of the bindings make the same checks on stand-ins."""

import pytest

import mlxkernels as mk
from tests.support.cases import CONV, DELTA, SCAN, SSD
from tests.support.cuda_checks import check_every_recurrence, check_tensor_cores


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["jax", "mlx"])
def test_on_a_real_gpu(kind):
    if mk.device.current(kind).platform != "cuda":
        pytest.skip(f"{kind} is not on the GPU")
    for op in (DELTA, SCAN, SSD, CONV):
        check_every_recurrence(op, kind)
    check_tensor_cores(kind)
