import sys

import pytest

import mlxkernels as mk
from mlxkernels.portable.xla import programs
from mlxkernels.runtime import first_use
from tests.portable.cuda.stand_ins import JaxGpu, MlxGpu


@pytest.fixture(autouse=True)
def _no_earlier_verdicts():
    first_use.verdict.cache_clear()
    yield
    first_use.verdict.cache_clear()


@pytest.fixture
def mlx_gpu(monkeypatch):
    return MlxGpu().install(monkeypatch)


@pytest.fixture
def jax_gpu(monkeypatch):
    if sys.platform != "linux" or mk.device.current("jax").platform != "cpu":
        pytest.skip("the stand-in for NVIDIA's driver needs Linux, and no real GPU")
    programs._cuda_program.clear_cache()  # or its kernels would not be loaded into this stand-in
    gpu = JaxGpu().install(monkeypatch)
    yield gpu
    mk.device.synchronize("jax")
    assert not gpu.complaints


@pytest.fixture(params=["jax", "mlx"])
def binding(request):
    """A library, and the stand-in for its GPU."""
    return request.param, request.getfixturevalue(f"{request.param}_gpu")
