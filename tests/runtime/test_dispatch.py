"""Which back end takes a call."""

import sys
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.core import hardware
from mlxkernels.core.arrays import kind_of
from tests.support import arrays
from tests.support.cases import CONV, SCAN, SSD
from tests.support.delta_cases import OP, make
from tests.support.oracle import relative_rms
from tests.support.oracles import gated_delta as oracle
from tests.support.processes import python


@pytest.mark.parametrize("kind", arrays.TYPES)
@pytest.mark.parametrize("backend", [None, "jax", "mlx", "metal-sim"])
def test_every_backend_returns_the_kind_it_was_given(kind, backend):
    case = make(dtype="bfloat16")
    y, state = OP(**arrays.all_to(kind, case), backend=backend)
    assert isinstance(y, arrays.TYPES[kind])
    assert isinstance(state, arrays.TYPES[kind])
    assert arrays.to_numpy(y).dtype == case["v"].dtype
    assert relative_rms(state, oracle.gated_delta(**case)[1]) < 1e-5


@pytest.mark.parametrize("kind", arrays.TYPES)
def test_automatic_choice_off_metal(kind):
    with mx.stream(mx.cpu):
        plan = mk.explain(OP, **arrays.all_to(kind, make()), chunk_size=16)
    assert plan.backend == "jax"
    assert str(plan).startswith(f"jax/{plan.variant}: ")


@pytest.mark.parametrize("kind", ["numpy", "mlx"])
def test_a_call_without_tokens_returns_a_state_of_its_own(kind):
    case = arrays.all_to(kind, make(T=0))
    _, state = OP(**case)
    state[:] = 0
    assert case["initial_state"].any()


def test_an_argument_is_an_order(monkeypatch):
    monkeypatch.setenv("MLXKERNELS_BACKEND", "mlx")
    assert mk.explain(OP, **make(), backend="jax").backend == "jax"
    with mx.stream(mx.cpu), pytest.raises(mk.UnsupportedError, match="not on an Apple GPU"):
        OP(**make(), backend="metal")


def test_a_variable_is_a_preference_read_at_each_call(monkeypatch):
    monkeypatch.setenv("MLXKERNELS_BACKEND", "mlx")
    assert mk.explain(OP, **make()).backend == "mlx"
    monkeypatch.setenv("MLXKERNELS_BACKEND", "metal")
    with mx.stream(mx.cpu):
        with pytest.warns(mk.FallbackWarning, match="MLXKERNELS_BACKEND=metal cannot run"):
            assert mk.explain(OP, **make()).backend == "jax"
        assert mk.explain(OP, **make()).backend == "jax"  # a second warning would be an error


@pytest.mark.parametrize("name", ["MLXKERNELS_BACKEND", "GATED_DELTA_CHUNK"])
def test_a_bad_variable_is_ignored_with_a_warning(monkeypatch, name):
    monkeypatch.setenv(name, "fast")
    with pytest.warns(mk.FallbackWarning, match=f"Ignoring {name}=fast: expected one of"):
        assert mk.explain(OP, **make()).backend == "jax"


def test_mlx_keeps_a_gpu_that_jax_cannot_reach(monkeypatch):
    monkeypatch.setattr(hardware, "mlx_platform", lambda: "cuda")
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    case = arrays.all_to("mlx", make(Dk=272))  # too wide for a CUDA kernel
    assert mk.explain(OP, **case).backend == "mlx"
    with pytest.raises(mk.UnsupportedError, match="JAX cannot reach the GPU"):
        OP(**case, backend="jax")


@pytest.mark.parametrize(
    "first_use", ["mk.causal_conv1d(x, x[0], backend='jax')", "mk.device.current('jax')"]
)
def test_jax_is_told_to_share_a_card_before_it_opens_it(first_use):
    code = f"""
        import contextlib, os, jax._src.xla_bridge as bridge, mlx.core as mx, mlxkernels as mk
        del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
        mk.core.hardware.mlx_platform, x = lambda: "cuda", mx.ones((1, 2, 2))
        seen, opens, variable = [], bridge._init_backend, "XLA_PYTHON_CLIENT_PREALLOCATE"
        bridge._init_backend = lambda name: seen.append(os.environ.get(variable)) or opens(name)
        with contextlib.suppress(mk.UnsupportedError):
            {first_use}
        print(set(seen))
    """
    assert python(code) == "{'false'}"


@pytest.mark.parametrize("kind", arrays.TYPES)
def test_every_op_from_several_threads(kind):
    def results(seed):
        cases = [
            (OP, make(seed=seed)),
            *((op.function, op.make(seed=seed)) for op in (SCAN, SSD, CONV)),
        ]
        k = arrays.to_library(np.random.default_rng(seed).standard_normal((1, 9, 2, 32), "f"), kind)
        cache = mk.KVCache(1, 2, 32, format="int8")
        cache.append(k, k)
        outputs = [op(**arrays.all_to(kind, case))[0] for op, case in cases]
        return list(map(np.array, [*outputs, cache.attend(k), mk.attention(k, k, k)]))

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(results, [0, 1, 2, 3] * 3))
    np.testing.assert_equal(together, list(map(results, range(4))) * 3)


def test_the_simulator_refuses_a_large_call():
    shapes = [(1, 2**20, 1, 32)] * 3 + [(1, 2**20, 1)] * 2
    with pytest.raises(mk.UnsupportedError, match="the simulator takes 16777216 elements"):
        OP(*map(mx.zeros, shapes), backend="metal-sim")


@pytest.mark.parametrize("kind", arrays.TYPES)
@pytest.mark.parametrize("native", ["0", "1"])
def test_a_new_length_does_not_compile_the_op_again(monkeypatch, caplog, kind, native):
    monkeypatch.setenv("MLXKERNELS_NATIVE", native)
    first, *others = (arrays.all_to(kind, make(T=T, Dk=24, Dv=8)) for T in (65, 70, 95))
    with jax.log_compiles():
        jax.clear_caches()
        OP(**first, backend="jax")
        for case in others:
            OP(**case, backend="jax")
    compiles = [message for message in caplog.messages if message.startswith("Compiling")]
    is_xla = mk.explain(OP, **first, backend="jax").variant == "xla"
    assert sum("_program" in message for message in compiles) == is_xla
    assert is_xla or not compiles


def test_import_loads_neither_mlx_nor_jax():
    code = "import sys, mlxkernels; print(sorted({'mlx', 'jax'} & set(sys.modules)))"
    assert python(code) == "[]"


@pytest.mark.parametrize("absent", ["jax", "mlx"])
def test_one_library_is_enough(absent):
    code = f"""
        import sys
        sys.modules[{absent!r}] = None
        import numpy as np, mlxkernels as mk
        x, gate = np.ones((1, 2, 1, 1), "f"), np.full((1, 2, 1), 0.5, "f")
        y, _ = mk.gated_delta_update(x, x, x, gate, gate)
        mk.device.synchronize(), mk.device.empty_cache()
        print(mk.explain("gated_delta_update", x, x, x, gate, gate).variant, *y.ravel())
    """
    assert python(code) == "native 0.5 0.625"


def test_results_stay_on_the_device_of_the_inputs():
    code = """
        import os, jax, numpy as np, mlxkernels as mk
        devices = jax.devices()
        shapes = [(2, 3, 1, 16)] * 3 + [(2, 3, 1)] * 2
        host = [np.full(shape, 0.1, "f") for shape in shapes]
        arrays = jax.device_put(host, devices[1])
        for native, backend in (("1", "jax"), ("0", "jax"), ("1", "mlx")):
            os.environ["MLXKERNELS_NATIVE"] = native
            for given in (arrays, [x[:, :0] for x in arrays]):
                results = mk.gated_delta_update(*given, backend=backend)
                assert all(x.devices() == {devices[1]} for x in results), (native, backend)
        rows = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P("x"))
        y, _ = mk.gated_delta_update(*jax.device_put(host, rows))
        print(len(y.devices()), np.allclose(y, mk.gated_delta_update(*host)[0]))
    """
    assert python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2") == "2 True"


def test_a_result_too_large_for_memory_raises():
    code = """
        import resource, mlx.core as mx, mlxkernels as mk
        weight = mx.ones((1024, 4))
        mx.eval(mk.causal_conv1d(mx.ones((1, 2, 1024)), weight))
        x = mx.broadcast_to(mx.ones(1024), (1, 2**22, 1024))
        accepted, _ = mk.causal_conv1d(x[:, : 2**20], weight)
        resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, resource.RLIM_INFINITY))
        for call in (
            lambda: mk.causal_conv1d(x, weight),
            lambda: mk.causal_conv1d(x, weight, backend="mlx"),
            lambda: mk.attention(x[:, :, None], x[:, :1, None], x[:, :1, None]),
            lambda: mx.eval(accepted),  # memory that ran out after the call
        ):
            try:
                mx.eval(call())
            except MemoryError as error:
                print("16.0 GiB" in str(error))
        print(mk.causal_conv1d(x[:, :4], weight)[0][0, -1, 0].item())
    """
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a limit on address space")
    assert python(code).split() == ["True", "True", "True", "False", "4.0"]


@pytest.mark.parametrize("name", ["jax", "mlx.core"])
def test_a_library_that_another_thread_is_importing_has_made_no_array(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert kind_of(1.0) is None
