import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.core import hardware
from tests.support.processes import python

libraries = pytest.mark.parametrize(("name", "xp"), [("mlx", mx), ("jax", jnp)])


@libraries
def test_an_array_names_its_device(name, xp):
    device = mk.device.current(xp.ones(2))
    assert device == mk.device.current(name)
    assert device.library == name
    assert device.platform in str(device)
    assert mk.device.supports_bfloat16(name) is True


def test_current_follows_mlx():
    with mx.stream(mx.cpu):
        assert mk.device.current().platform == "cpu"


@pytest.mark.parametrize(("has_metal", "platform"), [(True, "metal"), (False, "cuda")])
def test_a_gpu_is_metal_only_if_mlx_has_metal(monkeypatch, has_metal, platform):
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    monkeypatch.setattr(mx.metal, "is_available", lambda: has_metal)
    assert mk.device.current().platform == platform


@libraries
def test_peak_memory_sees_an_allocation(name, xp):
    mk.device.empty_cache()
    resets, before = mk.device.reset_peak_memory(name), mk.device.peak_memory(name)
    mk.device.synchronize(xp.ones(2**25) + 1)
    assert mk.device.peak_memory(name) >= (before if resets else 0) + 2**26


def test_synchronize_waits():
    x = jnp.linalg.matrix_power(jnp.eye(700), 9)
    mk.device.synchronize()
    assert x.is_ready()


def test_empty_cache_returns_what_mlx_holds(monkeypatch):
    cleared = []
    monkeypatch.setattr(mx, "clear_cache", lambda: cleared.append(True))
    mk.device.empty_cache("jax")
    assert not cleared
    mk.device.empty_cache()
    assert cleared


def test_a_backend_may_lack_any_facility(monkeypatch):
    monkeypatch.setattr(hardware, "mlx_platform", lambda: "cuda")
    lacking = "synchronize clear_cache get_peak_memory reset_peak_memory device_info bfloat16"
    for name in lacking.split():
        monkeypatch.delattr(mx, name)
    mk.device.synchronize()
    mk.device.empty_cache()
    assert mk.device.current().name
    assert mk.device.peak_memory() == 0
    assert mk.device.reset_peak_memory() is False
    assert mk.device.supports_bfloat16() is False


def test_with_neither_library():
    code = """
        import sys
        sys.modules["jax"] = sys.modules["mlx"] = None
        from mlxkernels import device
        device.synchronize(), device.empty_cache()
        print(device.current().library, device.peak_memory() > 0)
    """
    assert python(code) == "numpy True"


def test_bad_argument():
    assert mk.device.current(np.ones(1)).platform == "cpu"
    with pytest.raises(ValueError, match="expected an array, 'mlx', 'jax' or None"):
        mk.device.current("torch")
