"""The CPU kernels' vector widths, threads and conversions."""

import ctypes
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import mlx.core as mx
import numpy as np
import pytest

from mlxkernels.portable.cpu import library
from tests.support import (
    arrays,
    attention_cases,
    kv_cases,
    layer_cases,
    layer_checks,
    linear_cases,
    rowwise_cases,
)
from tests.support import cases as mamba
from tests.support.delta_cases import OP, check_gradients, cotangents, make, packed
from tests.support.oracle import relative_rms
from tests.support.oracles import gated_delta as oracle
from tests.support.targets import NATIVE


@pytest.fixture(autouse=True)
def _on_the_host():
    with jax.default_device(jax.devices("cpu")[0]), mx.stream(mx.cpu):
        yield


@pytest.fixture
def rebuilt():
    """Makes this process forget its kernels, before the test and after."""
    library._outcomes.clear()
    yield
    library._outcomes.clear()


def assert_correct(case):
    for got, expected in zip(OP(**case), oracle.gated_delta(**case), strict=True):
        assert relative_rms(got, expected) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize("lanes", [4, 8, 16])  # NEON, AVX2, AVX-512
def test_every_vector_width(rebuilt, monkeypatch, lanes):
    flags = (*library.KERNEL_FLAGS, "-O1", f"-DMK_LANES={lanes}")
    monkeypatch.setattr(library, "KERNEL_FLAGS", flags)
    for T, per_key in ((3, False), (3, True), (41, False), (41, True)):
        case = make(T=T, Dk=37, Dv=45, per_key=per_key, masked=True) | {"qk_l2norm": True}
        assert_correct(case)
        check_gradients(NATIVE, case)
    for op, T in itertools.product((mamba.SCAN, mamba.SSD, mamba.CONV), (3, 41)):
        op.check_gradients(NATIVE, op.make(T=T))
    attention_cases.check(NATIVE, attention_cases.make(causal=True), gradients=True)
    attention_cases.check(NATIVE, attention_cases.make(3, causal=True, dtype="bfloat16"))
    for format in ("bfloat16", "fp8", "int4"):
        kv_cases.check_ragged_prefill_and_decode(NATIVE, format, "bfloat16", 2, 16)


@pytest.mark.full
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_vector_width_in_the_rest_of_a_model(rebuilt, monkeypatch, lanes):
    flags = (*library.KERNEL_FLAGS, "-O1", f"-DMK_LANES={lanes}")
    monkeypatch.setattr(library, "KERNEL_FLAGS", flags)
    for layout in linear_cases.ONE_FOR_EACH_KERNEL:
        linear_cases.check_sample("bfloat16", layout)
    for name in rowwise_cases.NAMES:
        rowwise_cases.check_sample(name, "float32")
    for make_layer in layer_cases.MAIN.values():
        layer_checks.check_on_the_cpu(make_layer())


@pytest.mark.parametrize(
    ("op", "sizes"),
    [(mamba.SCAN, {"D": 600}), (mamba.SSD, {"H": 20, "P": 40}), (mamba.CONV, {"C": 3000})],
    ids=["scan", "ssd", "conv"],
)
def test_the_mamba_ops_do_not_depend_on_the_number_of_threads(monkeypatch, op, sizes):
    case, results = op.make(**sizes), []
    for threads in ("1", "2", "32"):
        monkeypatch.setenv("MLXKERNELS_THREADS", threads)
        results.append(op.check_gradients(NATIVE, case))
    np.testing.assert_equal(results[1:], results[:-1])


@pytest.mark.parametrize(
    "case",
    [
        make(T=70, Dk=64, Dv=128, per_key=True, masked=True),
        packed([0, 50, 50, 55, 100], Dk=128, Dv=128),
        pytest.param(make(T=2500, Hv=1), marks=pytest.mark.full),  # a span has two segments
    ],
    ids=["masked", "packed", "long"],
)
def test_cutting_a_sequence_among_threads_changes_no_gradient(monkeypatch, case):
    results = []
    for threads in ("1", "2", "32"):
        monkeypatch.setenv("MLXKERNELS_THREADS", threads)
        results.append(NATIVE.gradients(OP, cotangents(case), **case))
    np.testing.assert_equal(results[1:], results[:-1])
    check_gradients(NATIVE, case)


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
