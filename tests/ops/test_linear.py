"""`mk.linear` on every kernel, against float64."""

import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from tests.support import arrays
from tests.support.cases import full
from tests.support.linear_cases import (
    AFFINE,
    DENSE,
    FOUR_BITS,
    SMALL_FLOATS,
    check,
    check_eight_bits,
    check_gradients,
    in_a_tuple,
    in_eight_bits,
    make,
)
from tests.support.oracle import relative_rms
from tests.support.oracles import linear as oracle
from tests.support.targets import NATIVE, targets_of

TARGETS = targets_of("linear")
# Each width of code is a kernel of its own, which takes seconds to compile.
QUICK = [DENSE, FOUR_BITS, ("affine", 4, 32), ("affine", 4, 128)]
LAYOUTS = [DENSE, *AFFINE, *SMALL_FLOATS]


def each(name, values, quick):
    cases = [
        pytest.param(x, marks=[] if x in quick else [pytest.mark.full], id=str(x)) for x in values
    ]
    return pytest.mark.parametrize(name, cases)


@pytest.mark.targets(quick=bool)
@pytest.mark.parametrize("layout", [DENSE, FOUR_BITS], ids=str)
def test_results_and_gradients(target, layout):
    case = make(layout=layout, rows=(2,), bias=True)
    check(target, case)
    check_gradients(target, case)


@each("layout", LAYOUTS, QUICK)
@pytest.mark.parametrize("dtype", arrays.DTYPES)
def test_every_layout_with_few_tokens_and_with_many(target, layout, dtype):
    for T in (1, 2, 3, 4, 7, 13, 70):
        check(target, make(T, dtype=dtype, layout=layout))
    for T in (3, 40):
        check_gradients(target, make(T, dtype=dtype, layout=layout))


@each("layout", LAYOUTS[1:], QUICK)
def test_every_layout_with_activations_of_eight_bits(layout):
    for T in (1, 2, 3, 4, 7, 13, 70):
        check_eight_bits(layout, T)
    check_eight_bits(layout, 2, N=515, K=2176)


@pytest.mark.parametrize("outlier", [1, 6, 50, 5000, 1e12])
def test_an_outlier_that_the_weight_ignores_costs_eight_bits_nothing(outlier):
    case = make(20, 128, 1024, "bfloat16", FOUR_BITS)
    case["x"][..., 3::64] = outlier
    case["weight"] = case["weight"].copy()
    case["weight"][:, ::8] = case["weight"][:, ::8] & ~np.uint32(0xF000) | 0x8000  # the code 8
    case["biases"] = -8 * case["scales"]
    assert relative_rms(in_eight_bits(case), oracle.linear(**case)) < 0.008


@pytest.mark.parametrize(("step", "outlier"), [(4, 200), (2, 1000)])
def test_so_do_many_outliers(step, outlier):
    case = make(2, 128, 1024, "bfloat16", FOUR_BITS)
    case["x"][..., ::step] = outlier
    places = np.uint32(sum(0xF << shift for shift in range(0, 32, 4 * step)))
    case["weight"] = case["weight"] & ~places | places & 0x88888888
    case["biases"] = -8 * case["scales"]
    assert relative_rms(in_eight_bits(case), oracle.linear(**case)) < 0.008
    assert relative_rms(mk.linear(**case), oracle.linear(**case)) < 0.002


@pytest.mark.parametrize("product", [lambda case: mk.linear(**case), in_eight_bits])
def test_a_token_s_result_does_not_depend_on_the_others(product):
    case = make(24, 100, 1088, "bfloat16", FOUR_BITS)
    case["x"][0, 4, 9] = 300
    among_few = [product(case | {"x": case["x"][:, t : t + 3]}) for t in range(0, 24, 3)]
    np.testing.assert_array_equal(np.concatenate(among_few, axis=1), product(case))
    alone = [product(case | {"x": case["x"][:, t : t + 1]}) for t in range(24)]
    assert np.mean(np.concatenate(alone, axis=1) != product(case)) < 0.01  # sums in another order


@pytest.mark.parametrize("size", [1e-32, 1e-19, 1e19, 1e32])
def test_tiny_and_huge_activations(size):
    case = make(dtype="bfloat16", layout=FOUR_BITS)
    case["x"] = (case["x"].astype(np.float64) * size).astype(case["x"].dtype)
    for y, limit in [(mk.linear(**case), 2e-3), (in_eight_bits(case), 8e-3)]:
        assert relative_rms(np.float64(y) / size, oracle.linear(**case) / size) < limit


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("T", [1, 4, 33, full(600)])
def test_odd_and_large_sizes(dtype, T):
    for N, K in [(1, 1), (3, 7), (65, 1025), (129, 2100)]:
        case = make(T, N, K, dtype, bias=True)
        check(NATIVE, case)
        check_gradients(NATIVE, case)
    for N, K in [(1, 32), (65, 96), (129, 2080)]:
        case = make(T, N, K, dtype, ("affine", 4, 32), bias=True)
        check(NATIVE, case)
        check_gradients(NATIVE, case)


@pytest.mark.parametrize("layout", [DENSE, FOUR_BITS], ids=str)
@pytest.mark.parametrize("T", [2, 40])
def test_strided_arrays_give_the_results_of_copies(layout, T):
    case = make(T, dtype="bfloat16", layout=layout, bias=True)
    views = {n: np.asfortranarray(x[::-1])[::-1] for n, x in case.items() if hasattr(x, "ndim")}
    expected = oracle.linear(**case)
    assert relative_rms(mk.linear(**case | views), expected) < 2e-3


@each("layout", [DENSE, FOUR_BITS, ("affine", 8, 64), ("mxfp4", 4, 32)], QUICK)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("T", [1, 20])
@pytest.mark.parametrize("outlier", [1, 50, 400, 5000])
@pytest.mark.parametrize("is_ignored", [False, True], ids=["felt", "ignored"])
def test_the_error_is_within_one_and_a_half_of_stocks(layout, dtype, T, outlier, is_ignored):
    """Real models often have almost no weight on an outlier, so that its neighbours decide."""
    case = make(T, 128, 1024, dtype)
    case["x"][..., [3, 500]] = outlier
    case["weight"][:, [3, 500]] *= not is_ignored
    x, weight = (arrays.to_library(case[name], "mlx") for name in ("x", "weight"))
    if layout is None:
        stock = x @ weight.T
    else:
        options = dict(zip(("mode", "bits", "group_size"), layout, strict=True))
        parts = mx.quantize(weight, **options)
        stock = mx.quantized_matmul(x, *parts, **options)
        case |= zip(("weight", "scales", "biases"), map(arrays.to_numpy, parts), strict=False)
        case |= options
    expected, (ours,) = oracle.linear(**case), NATIVE.run(in_a_tuple, **case)
    assert relative_rms(ours, expected) <= 1.5 * relative_rms(arrays.to_numpy(stock), expected)


@pytest.mark.parametrize("layout", [DENSE, FOUR_BITS], ids=str)
@pytest.mark.parametrize("T", [3, 40])
def test_a_token_that_is_not_finite_spoils_only_its_own_row(layout, T):
    case = make(T, dtype="bfloat16", layout=layout)
    clean = mk.linear(**case)
    case["x"][0, 0, 5], case["x"][0, 1, 70] = np.nan, np.inf
    y = mk.linear(**case)
    assert not np.isfinite(y[0, :2].astype(np.float32)).any()
    np.testing.assert_array_equal(y[0, 2:], clean[0, 2:])


@pytest.mark.parametrize("name", ["scales", "biases"])
@pytest.mark.parametrize("K", [32, 96, 576])
def test_a_group_that_is_not_finite_spoils_only_its_own_output(name, K):
    weight, scales, biases = mx.quantize(mx.random.normal((16, K)), 32)
    given, x = {"scales": scales, "biases": biases}, mx.ones((1, K), mx.bfloat16)
    given[name][9, 0] = np.inf
    y = mk.linear(x, weight, **given, group_size=32, bits=4)
    assert np.flatnonzero(~np.isfinite(np.array(y))).tolist() == [9]


@pytest.mark.parametrize("shape", [(384,), (0, 384), (2, 0, 384), (2, 1, 3, 384)])
def test_any_leading_axes(shape):
    case = make(layout=FOUR_BITS) | {"x": np.ones(shape, np.float32)}
    y = mk.linear(**arrays.all_to("mlx", case))
    np.testing.assert_allclose(np.array(y), oracle.linear(**case), atol=1e-4, strict=False)
    assert y.shape == (*shape[:-1], 70)


def test_mixed_dtypes_give_float32_as_in_mlx():
    case = make(dtype="bfloat16", layout=FOUR_BITS)
    case["x"] = case["x"].astype(np.float16)
    y = mk.linear(**case)
    assert y.dtype == np.float32
    assert relative_rms(y, oracle.linear(**case)) < 1e-5


@pytest.mark.parametrize("layout", [DENSE, FOUR_BITS], ids=str)
def test_on_a_gpu_it_is_mlx_s_own_product_and_gradient(gpu, layout):
    case = make(layout=layout, bias=True)
    given = arrays.all_to("mlx", case)
    assert str(mk.explain(mk.linear, **given)).startswith("mlx/fused")
    (y,), (dx,) = mx.vjp(
        lambda x: mk.linear(**given | {"x": x}), [given["x"]], [mx.ones((1, 5, 70))]
    )
    assert relative_rms(y, oracle.linear(**case)) < 1e-5
    assert relative_rms(dx, oracle.gradients(np.ones((1, 5, 70)), **case)["x"]) < 1e-5
    assert not gpu.launched


def test_the_weight_is_not_copied():
    given = arrays.all_to("mlx", make(40, 4096, 1024, "bfloat16", FOUR_BITS))
    mx.eval(mk.linear(**given))
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(mk.linear(**given))
    assert mx.get_peak_memory() - before < given["weight"].nbytes / 4


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bits": 8}, ValueError, "holds 192 codes of 8 bits, but x has 384 features"),
        ({"bits": 7}, ValueError, "bits is 7; the affine mode has 1 or 2"),
        ({"group_size": 32}, ValueError, r"scales has shape \(70, 6\); expected \[N=70, groups=12"),
        ({"mode": "int4"}, ValueError, "mode is 'int4'"),
        ({"mode": "mxfp4", "group_size": None}, ValueError, "the mxfp4 mode has no biases"),
        ({"biases": None}, ValueError, "the affine mode needs biases"),
        ({"scales": None}, ValueError, "need scales"),
        (dict.fromkeys(["scales", "biases", "bits", "group_size"]), TypeError, "needs its scales"),
        ({"weight": np.ones((70, 48), np.float32)}, TypeError, "weight with scales has dtype"),
        ({"bias": np.ones(3, np.float32)}, ValueError, r"bias has shape \(3,\)"),
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": np.ones((2, 384), int)}, TypeError, "x has dtype int64"),
        ({"x": np.ones((), np.float32)}, ValueError, r"x has shape \(\)"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        mk.linear(**make(layout=FOUR_BITS) | changes)


@pytest.mark.parametrize("dtype", arrays.DTYPES)
@pytest.mark.parametrize("size", [100, 350, 2000, 20000])
@pytest.mark.parametrize(("T", "group"), [(1, 64), (40, 128), (40, 32)])
def test_a_huge_activation_that_the_weight_ignores(dtype, size, T, group):
    case = make(T, K=1024, dtype=dtype, bias=True)
    case["x"][0, ::2, 5], case["weight"][:, 5] = size, 0
    parts = mx.quantize(arrays.to_library(case["weight"], "mlx"), group, 4)
    case |= zip(("weight", "scales", "biases"), map(arrays.to_numpy, parts), strict=True)
    case |= {"bits": 4, "group_size": group}
    (y,), expected = NATIVE.run(in_a_tuple, **case), oracle.linear(**case)
    rounding = relative_rms(expected.astype(y.dtype), expected)
    assert relative_rms(y, expected) <= (1e-5 if dtype == "float32" else 1.5 * rounding)
