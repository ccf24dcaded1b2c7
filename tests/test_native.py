"""The C++ build cache, and the CPU kernels' vector widths, threads and conversions."""

import ctypes
import itertools
import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels import _build
from mlxkernels.portable.cpu import native
from tests import arrays, oracle, processes
from tests.attention import test_cache
from tests.gated_delta.cases import OP, check_gradients, cotangents, make
from tests.mamba import cases as mamba
from tests.targets import Target

NATIVE = Target("jax", "native", "mlx")
SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return VALUE; }'


@pytest.fixture(autouse=True)
def _on_the_host():
    with jax.default_device(jax.devices("cpu")[0]), mx.stream(mx.cpu):
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXKERNELS_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture
def rebuilt():
    """Makes this process forget its kernels, before the test and after."""
    functions = native.kernel, native.is_ready
    [function.cache_clear() for function in functions]
    yield
    [function.cache_clear() for function in functions]


def logging_compiler(folder, name="cxx", extra=""):
    script = folder / name
    real = shlex.join(_build.compiler())
    script.write_text(f'#!/bin/sh\necho "$@" >> "{folder}/log"\nexec {real} {extra} "$@"\n')
    script.chmod(0o755)
    return str(script)


def assert_correct(case):
    for got, expected in zip(OP(**case), oracle.gated_delta(**case), strict=True):
        assert oracle.relative_rms(got, expected) < 1e-5


def test_key_takes_in_source_headers_flags_and_compiler(cache, tmp_path, monkeypatch):
    header = tmp_path / "value.h"
    header.write_text("#define VALUE 1")
    monkeypatch.setenv("CXX", logging_compiler(tmp_path))

    def build(source=SOURCE, flags=()):
        return _build.compile_object("t", source, ["-include", str(header), *flags], [header])

    first = build()
    assert build() == first
    paths = [first, build(SOURCE + " "), build(flags=_build.host_flags())]
    header.write_text("#define VALUE 2")
    paths.append(build())
    # The same command now predefines other macros, as after an upgrade or on another CPU.
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("CXX", logging_compiler(tmp_path, extra="-D__NEWER_CPU__"))
    _build._target.cache_clear()
    paths.append(build())
    assert len({path.parent for path in paths}) == 5
    assert _build.load_library("t", paths[-1:]).answer() == 2


def test_concurrent_processes_compile_once(cache, tmp_path):
    code = f"""
        from mlxkernels import _build
        unit = _build.compile_object("t", {SOURCE!r}, ["-DVALUE=7"], [])
        print(_build.load_library("t", [unit]).answer())
    """
    compiler = logging_compiler(tmp_path)
    running = [processes.start(code, CXX=compiler) for _ in range(4)]
    assert [processes.finish(process) for process in running] == ["7"] * 4
    assert (tmp_path / "log").read_text().count(" -o ") == 2


def test_a_damaged_file_is_rebuilt(cache):
    path = _build.compile_object("t", SOURCE, ["-DVALUE=3"], [])
    path.write_bytes(path.read_bytes()[:100])
    again = _build.compile_object("t", SOURCE, ["-DVALUE=3"], [])
    assert _build.load_library("t", [again]).answer() == 3


def test_a_cache_that_cannot_be_written_is_replaced(cache):
    cache.write_text("a file is in the way")
    unit = _build.compile_object("t", SOURCE, ["-DVALUE=4"], [])
    assert _build.load_library("t", [unit]).answer() == 4


@pytest.mark.parametrize(("cxx", "cause"), [("no-such-cxx", "was not found"), ("false", "failed")])
def test_without_a_compiler_it_warns_once_and_uses_xla(rebuilt, monkeypatch, cxx, cause):
    monkeypatch.setenv("CXX", cxx)
    with pytest.warns(mk.FallbackWarning, match=f"Using XLA .* {cause}"):
        assert mk.explain(OP, **make()).variant == "xla"
    assert_correct(make())


@pytest.mark.parametrize("lanes", [4, mamba.full(8), mamba.full(16)])  # NEON, AVX2, AVX-512
def test_every_vector_width(rebuilt, monkeypatch, lanes):
    flags = (*native._KERNEL_FLAGS, "-O1", f"-DMK_LANES={lanes}")
    monkeypatch.setattr(native, "_KERNEL_FLAGS", flags)
    for T, per_key in ((3, False), (3, True), (41, False), (41, True)):
        case = make(T=T, Dk=37, Dv=45, per_key=per_key, masked=True) | {"qk_l2norm": True}
        assert_correct(case)
        check_gradients(NATIVE, case)
    for op, T in itertools.product((mamba.SCAN, mamba.SSD, mamba.CONV), (3, 41)):
        op.check_gradients(NATIVE, op.make(T=T))
    for format in ("bfloat16", "fp8", "int4"):
        test_cache.test_ragged_prefill_and_decode(NATIVE, format, "bfloat16", 2, 16)


@pytest.mark.parametrize(
    ("op", "sizes"),
    [(mamba.SCAN, {"D": 600}), (mamba.SSD, {"H": 20, "P": 40}), (mamba.CONV, {"C": 3000})],
    ids=["scan", "ssd", "conv"],
)
def test_the_mamba_ops_do_not_depend_on_the_number_of_threads(monkeypatch, op, sizes):
    case, results = op.make(**sizes), []
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("MLXKERNELS_THREADS", threads)
        results.append(op.check_gradients(NATIVE, case))
    np.testing.assert_equal(results[1:], results[:-1])


@pytest.mark.parametrize("T", [9, 50])
def test_results_do_not_depend_on_the_number_of_threads(monkeypatch, T):
    case, results = make(T=T, Hk=2, Hv=4, Dk=128, Dv=200), []
    for threads in ("1", "2", "7", "3"):
        monkeypatch.setenv("MLXKERNELS_THREADS", threads)
        results.append(NATIVE.gradients(OP, cotangents(case), **case))
    np.testing.assert_equal(results[1:], results[:-1])
    assert_correct(case)


def test_calls_from_several_threads():
    cases = [make(T=30, Hv=4, Dk=64, Dv=64, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: OP(**case), cases * 25))
    np.testing.assert_equal(results, [OP(**case) for case in cases] * 25)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_still_computes():
    case = make(T=30, Hv=4, Dk=64, Dv=64)
    expected, _ = OP(**case)
    if (child := os.fork()) == 0:
        ctypes.CDLL(None).alarm(60)
        os._exit(int(not np.array_equal(OP(**case)[0], expected)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_conversions_round_as_numpy_does(dtype):
    """With a unit key and query, one token's state is beta * v, and y is that state rounded."""
    v = np.arange(2**16, dtype=np.uint16).view(arrays.DTYPES[dtype]).reshape(1, 1, 1, -1)
    unit = np.ones((1, 1, 1, 1), v.dtype)
    for rate in (1.0, 1.5, 0.3):
        beta = np.full((1, 1, 1), rate, np.float32)
        y, state = OP(unit, unit, v, beta, beta)
        with np.errstate(all="ignore"):
            exact = v.astype(np.float32) * beta
            normal = ~(np.abs(exact) < 1e-37)  # float32 subnormals may be flushed
            rounded = exact.astype(v.dtype).astype(np.float32)
        np.testing.assert_array_equal(state.reshape(v.shape)[normal], exact[normal])
        np.testing.assert_array_equal(y.astype(np.float32)[normal], rounded[normal])
