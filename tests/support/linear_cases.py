"""Inputs for `mk.linear`, and its comparison with the oracle."""

import mlx.core as mx
import numpy as np

import mlxkernels as mk
from mlxkernels.ops.linear.declaration import OP, Options
from mlxkernels.ops.linear.weights import Layout
from tests.support import arrays
from tests.support.oracle import relative_rms
from tests.support.oracles import linear as oracle
from tests.support.rowwise_cases import as_function
from tests.support.targets import NATIVE

DENSE, FOUR_BITS = None, ("affine", 4, 64)
AFFINE = [("affine", bits, group) for bits in (1, 2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
SMALL_FLOATS = [("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]
ONE_FOR_EACH_KERNEL = [DENSE, *(x for x in AFFINE if x[2] == 64), *SMALL_FLOATS]
# Tokens and outputs. The kernels for one and for two tokens take only whole fours of outputs.
SAMPLE_SIZES = (1, 68), (2, 68), (3, 70), (37, 70)


def make(T=5, N=70, K=384, dtype="float32", layout=DENSE, rows=(1,), bias=False):
    random, to = np.random.default_rng(0), arrays.DTYPES[dtype]
    x, weight = random.standard_normal((*rows, T, K)), random.standard_normal((N, K)) / K**0.5
    case = {"x": x.astype(to), "weight": weight.astype(to)}
    if layout is not None:
        mode, bits, group = layout
        parts = mx.quantize(arrays.to_library(case["weight"], "mlx"), group, bits, mode)
        case |= zip(("weight", "scales", "biases"), map(arrays.to_numpy, parts), strict=False)
        case |= {"mode": mode, "bits": bits, "group_size": group}
    return case | {"bias": random.standard_normal(N).astype(to)} if bias else case


def in_a_tuple(**arguments):
    return (mk.linear(**arguments),)


def check(target, case):
    """A 16-bit result may add a little to its own rounding: x becomes 16-bit integers."""
    (y,), expected = target.run(in_a_tuple, **case), oracle.linear(**case)
    assert (y.shape, y.dtype) == (expected.shape, case["x"].dtype)
    limit = 1e-5 + 1.1 * relative_rms(expected.astype(y.dtype), expected) * (y.itemsize == 2)
    assert relative_rms(y, expected) <= limit


def check_gradients(target, case):
    dy = np.random.default_rng(1).standard_normal(oracle.linear(**case).shape)
    dy = dy.astype(case["x"].dtype)
    _, found = target.gradients(in_a_tuple, [dy], **case)
    expected = oracle.gradients(dy, **case)
    assert found.keys() == expected.keys()
    for name, got in found.items():
        rounding = relative_rms(expected[name].astype(got.dtype), expected[name])
        assert relative_rms(got, expected[name]) <= 1e-5 + 1.5 * rounding, name


def in_eight_bits(case):
    """The product as a patched layer makes it."""
    options = Options(Layout(case["mode"], case["bits"], case["group_size"]), eight_bits=True)
    given = {name: x for name, x in case.items() if name in OP.inputs}
    return NATIVE.run(as_function(OP, options), **given)[0]


def check_eight_bits(layout, T, N=70, K=384):
    """Eight bits hold these activations exactly, apart from some outliers.

    The first token and the first two rows have the largest numbers, so a narrow sum would overflow.
    """
    case, random = make(T, N, K, "bfloat16", layout, bias=True), np.random.default_rng(2)
    x = random.integers(-127, 128, (1, T, K))
    x[0, 1:, 5::101] = 2048
    x[..., ::16] = -127  # after the outliers, so that every group keeps a scale of exactly 1
    x[0, 0] = 127
    case["x"], case["weight"] = x.astype(case["x"].dtype), case["weight"].copy()
    case["weight"][0], case["weight"][1] = 0x77777777, 0x77777777
    if layout[0] == "affine":
        case["weight"][1] = 0xFFFFFFFF
    expected = oracle.linear(**case)
    np.testing.assert_allclose(np.float64(in_eight_bits(case)), expected, rtol=2**-8, atol=0.02)


def check_sample(dtype, layout):
    """One C++ kernel, for builds that are too slow to run all of the tests above."""
    for T, N in SAMPLE_SIZES:
        check(NATIVE, make(T, N, dtype=dtype, layout=layout, bias=True))
        if layout is not DENSE and dtype == "bfloat16":
            check_eight_bits(layout, T, N)
    check_gradients(NATIVE, make(dtype=dtype, layout=layout))
