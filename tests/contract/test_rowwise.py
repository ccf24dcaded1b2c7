"""The private row-wise ops on every kernel, against float64."""

import numpy as np
import pytest

from mlxkernels.ops.rowwise import logsumexp, norm, rope, sampling
from mlxkernels.ops.rowwise.sampling import Top
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call
from tests.contract.oracles import rowwise as oracle
from tests.contract.targets import NATIVE, targets_of
from tests.support import arrays

NAMES = ["gated_norm", "rope", "logsumexp", "keep_top", "pick"]
TARGETS = targets_of("gated_norm")
every_dtype = pytest.mark.parametrize("dtype", arrays.DTYPES)


def noise(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(arrays.DTYPES[dtype])


def wide(x):
    return x.astype(np.float64) if x is not None and "float" in str(x.dtype) else x


def as_function(op, options):
    return lambda backend, **given: dispatch.run(Call(op, op.record(**given), options, backend))


def expected_of(op, options, given):
    return getattr(oracle, op.name)(*map(wide, op.record(**given)), options)


def check(target, op, options, **given):
    """Each gradient is judged by its slope along one direction."""
    function, expected = as_function(op, options), expected_of(op, options, given)
    (y,) = target.run(function, **given)
    assert y.dtype == given["x"].dtype
    target.assert_close([y], [expected])
    dy = noise(y.shape, y.dtype.name, seed=7)
    for name, gradient in target.gradients(function, [dy], **given)[1].items():
        if name == "periods":
            continue
        step = 1e-6 * noise(gradient.shape, seed=8).astype(np.float64)
        moved = expected_of(op, options, given | {name: wide(given[name]) + step})
        rise, size = np.vdot(moved - expected, wide(dy)), 1e-6 * np.linalg.norm(wide(gradient))
        assert (
            abs(np.vdot(wide(gradient), step) - rise) < (1e-2 if y.itemsize == 2 else 1e-4) * size
        )


@every_dtype
@pytest.mark.parametrize(
    ("shape", "has_gate", "weight", "options"),
    [
        ((2, 3, 45), False, (45,), norm.Options(1e-5)),
        ((1, 40, 1030), True, None, norm.Options()),
        ((2, 3, 4, 7), True, (7,), norm.Options(0.5, silu_gate=False)),
        ((1, 3, 4, 32), True, (4, 32), norm.Options(1e-6)),
    ],
)
def test_norms_and_gates(target, dtype, shape, has_gate, weight, options):
    z, weight = noise(shape, dtype, 1) if has_gate else None, weight and noise(weight, dtype, 2)
    check(target, norm.OP, options, x=noise(shape, dtype), z=z, weight=weight)


@every_dtype
@pytest.mark.parametrize(
    ("offset", "periods", "options"),
    [
        (0, None, rope.Options(20, False, 1e4)),
        ([3, 17], None, rope.Options(6, True, 50.0, scale=0.25)),
        ([9], [1.0, 3.0, np.inf], rope.Options(6, False, None)),
    ],
)
def test_rope(target, dtype, offset, periods, options):
    periods = periods and np.array(periods, np.float32)
    x, offset = noise((2, 3, 5, 20), dtype), np.array(offset, np.int32)
    check(target, rope.OP, options, x=x, offset=offset, periods=periods)


@every_dtype
@pytest.mark.parametrize("targets", [None, [[0, 2499, -1], [1023, 1024, 7]]])
def test_logsumexp_and_cross_entropy(target, dtype, targets):
    x = noise((2, 3, 2500), dtype)
    x[0, 0, 2100], x[1, 0, :1000] = 30, -np.inf
    check(target, logsumexp.OP, None, x=x, targets=targets and np.array(targets, np.int32))


def test_logsumexp_keeps_what_is_not_finite(target):
    x = noise((1, 3, 1100))
    x[0, 0], x[0, 1, 1050], x[0, 2, 3] = -np.inf, np.inf, np.nan
    (y,) = target.run(as_function(logsumexp.OP, None), x=x)
    np.testing.assert_array_equal(y, [[-np.inf, np.inf, np.nan]])


def logits(dtype):
    """A sharp row, a flat one, one that is mostly ruled out, and one of equal numbers."""
    x = noise((2, 2, 1300)) * np.array([[6], [0.01], [1], [0]]).reshape(2, 2, 1)
    x[1, 0, 5:] = -np.inf
    return x.astype(arrays.DTYPES[dtype])


@every_dtype
@pytest.mark.parametrize("top", [Top(1), Top(40), Top(1299), Top(mass=0.31), Top(mass=0.97)])
def test_keeping_the_likeliest(target, dtype, top):
    (kept,) = target.run(as_function(sampling.KEEP_TOP, top), x=logits(dtype))
    np.testing.assert_array_equal(wide(kept), oracle.keep_top(wide(logits(dtype)), top))


@every_dtype
@pytest.mark.parametrize("uniform", [None, 0.1234, 0.5001, 0.9003])
def test_picking_a_token(target, dtype, uniform):
    given = {"x": logits(dtype), "uniform": uniform and np.full((2, 2), uniform, np.float32)}
    (tokens,) = target.run(as_function(sampling.PICK, 0.7), **given)
    np.testing.assert_array_equal(tokens, expected_of(sampling.PICK, 0.7, given))


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_a_token_that_is_ruled_out_is_never_drawn(target, uniform):
    x = np.full((1, 1, 3000), -np.inf, np.float32)
    x[..., 1500:1600] = noise(100)
    given = {"x": x, "uniform": np.full((1, 1), uniform, np.float32)}
    assert 1500 <= target.run(as_function(sampling.PICK, 1.0), **given)[0].item() < 1600


def check_sample(name, dtype):
    """One C++ kernel, for builds that are too slow to run all of the tests above."""
    if name == "gated_norm":
        test_norms_and_gates(NATIVE, dtype, (2, 3, 4, 37), True, (37,), norm.Options(0.5))
    elif name == "rope":
        test_rope(NATIVE, dtype, [3, 17], None, rope.Options(18, False, 1e4))
    elif name == "logsumexp":
        test_logsumexp_and_cross_entropy(NATIVE, dtype, [[0, 2499, -1], [1023, 1024, 7]])
    elif name == "keep_top":
        test_keeping_the_likeliest(NATIVE, dtype, Top(mass=0.31))
    else:
        test_picking_a_token(NATIVE, dtype, 0.5001)
