"""The residual sum with its norm, and the norms of heads with RoPE, against float64."""

import mlx.core as mx
import numpy as np
import pytest

from mlxkernels.ops.rowwise import add_norm, norm_rope
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call
from tests.support import arrays, rowwise_shapes
from tests.support.cases import full
from tests.support.oracles import rowwise as oracle
from tests.support.rowwise_cases import as_function, expected_of, noise, wide
from tests.support.targets import targets_of

TARGETS = targets_of("add_norm")
on_gpus = pytest.mark.targets(where=lambda target: target.has_gpu_kernels)
ROPE = norm_rope.Options(1e-6, 64, False, 1e7)


@pytest.mark.parametrize(
    ("dtype", "D", "weight"),
    [
        ("bfloat16", 2564, "bfloat16"),
        ("bfloat16", 45, "float32"),
        ("float32", 6, None),
        full("float16", 8192, "float16"),
    ],
)
def test_the_norm_is_that_of_the_rounded_sum(target, dtype, D, weight):
    x, residual = noise((2, 3, D), dtype), noise((2, 3, D), dtype, seed=1)
    given = {"x": x, "residual": residual, "weight": weight and noise(D, weight, seed=2)}
    options = add_norm.Options(0.1)
    total, normed = target.run(as_function(add_norm.OP, options), **given)
    assert (total.dtype.name, normed.dtype.name) == (dtype, weight or dtype)
    stock = arrays.to_library(x, "mlx") + arrays.to_library(residual, "mlx")
    np.testing.assert_array_equal(total, arrays.to_numpy(stock))
    expected = oracle.add_norm(*map(wide, given.values()), options, x.dtype)
    if target.backend != "jax" or dtype == "float32":  # XLA may leave a rounding out
        target.assert_close([total, normed], expected)


def heads(dtype, D, offset, periods=None, weighted=True):
    given = {"q": noise((2, 3, 4, D), dtype), "k": noise((2, 3, 1, D), dtype, seed=1)}
    for seed, name in enumerate(["q_weight", "k_weight"], start=2):
        given[name] = noise(D, dtype, seed) if weighted else None
    periods = periods and np.array(periods, np.float32)
    return given | {"offset": np.array(offset, np.int32), "periods": periods}


def check_heads(target, options, given):
    results = target.run(as_function(norm_rope.OP, options), **given)
    assert {x.dtype for x in results} == {given["q"].dtype}
    target.assert_close(results, expected_of(norm_rope.OP, options, given))


@pytest.mark.parametrize(
    ("options", "given"),
    [
        (ROPE, heads("bfloat16", 256, 5)),
        (norm_rope.Options(0.5, 70, True, 50.0, 0.25), heads("float32", 75, [3, -17])),
        (norm_rope.Options(0.1, 6, False, None), heads("float16", 6, [9], [1, 3, np.inf], False)),
    ],
)
def test_heads_are_normed_and_turned(target, options, given):
    check_heads(target, options, given)


@on_gpus
@pytest.mark.parametrize("periods", [None, list(1.37 ** np.arange(32))])
def test_far_positions_lose_no_accuracy(target, periods):
    options = ROPE._replace(base=None if periods else 1e7, scale=0.7)
    check_heads(target, options, heads("float32", 64, [262_143, 9_999_991], periods))


@on_gpus
def test_views_are_read_by_their_strides(target):
    given = heads("float32", 64, [5, 900])
    views = arrays.all_to("mlx", given)
    views["q"] = mx.concatenate([views["q"], mx.full((2, 3, 4, 64), np.nan)], axis=3)[..., :64]
    views["k"] = mx.contiguous(views["k"].T).T
    views["offset"] = mx.array([5, 0, 900, 0])[::2]
    results = target.call(as_function(norm_rope.OP, ROPE), **views)
    target.assert_close(list(map(np.array, results)), expected_of(norm_rope.OP, ROPE, given))


@pytest.mark.all_kernels
@pytest.mark.parametrize("name", rowwise_shapes.REAL)
def test_a_real_call_passes_the_check_at_first_use(gpu, name):
    found = dispatch.explain(rowwise_shapes.real_call(name))
    assert (found.backend, found.variant) == ("metal", "rows")


def test_a_row_that_is_too_long_goes_to_plain_ops(gpu):
    x = mx.ones((1, 1, 2049))
    found = dispatch.explain(Call(add_norm.OP, add_norm.Inputs(x, x), add_norm.Options(1e-6)))
    assert found.backend == "mlx"
    assert "up to 2048 elements, not 2049" in found.reason


def test_bad_calls_are_refused():
    x, given = mx.ones((1, 1, 8)), arrays.all_to("mlx", heads("float32", 64, 0))
    with pytest.raises(TypeError, match="residual has dtype float16; expected float32"):
        as_function(add_norm.OP, add_norm.Options(1e-6))(None, x=x, residual=x.astype(mx.float16))
    for options, changes, message in [
        (ROPE._replace(dims=66), {}, "dims is 66"),
        (ROPE._replace(base=0.0), {}, "base is 0.0"),
        (ROPE._replace(base=None), {}, "either a base or periods"),
        (ROPE, {"offset": mx.array([1, 2, 3])}, "offset has shape"),
        (ROPE, {"k": given["k"][:, :2]}, "k has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            as_function(norm_rope.OP, options)("metal-sim", **given | changes)
