"""Compares each row-wise op with its oracle."""

import numpy as np

from mlxkernels.ops.rowwise import logsumexp, norm, rope, sampling
from mlxkernels.ops.rowwise.sampling import Top
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call
from tests.support import arrays
from tests.support.oracles import rowwise as oracle
from tests.support.targets import NATIVE

NAMES = ["gated_norm", "rope", "logsumexp", "keep_top", "pick"]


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


def check_norm(target, dtype, shape, has_gate, weight, options, has_bias=False):
    z, weight = noise(shape, dtype, 1) if has_gate else None, weight and noise(weight, dtype, 2)
    bias = noise(shape[-1], dtype, 3) if has_bias else None
    check(target, norm.OP, options, x=noise(shape, dtype), z=z, weight=weight, bias=bias)


def check_rope(target, dtype, offset, periods, options):
    periods = periods and np.array(periods, np.float32)
    x, offset = noise((2, 3, 5, 20), dtype), np.array(offset, np.int32)
    check(target, rope.OP, options, x=x, offset=offset, periods=periods)


def check_logsumexp(target, dtype, targets):
    x = noise((2, 3, 2500), dtype)
    x[0, 0, 2100], x[1, 0, :1000] = 30, -np.inf
    check(target, logsumexp.OP, None, x=x, targets=targets and np.array(targets, np.int32))


def logits(dtype):
    """A sharp row, a flat one, one that is mostly ruled out, and one of equal numbers."""
    x = noise((2, 2, 1300)) * np.array([[6], [0.01], [1], [0]]).reshape(2, 2, 1)
    x[1, 0, 5:] = -np.inf
    return x.astype(arrays.DTYPES[dtype])


def check_keep_top(target, dtype, top):
    (kept,) = target.run(as_function(sampling.KEEP_TOP, top), x=logits(dtype))
    np.testing.assert_array_equal(wide(kept), oracle.keep_top(wide(logits(dtype)), top))


def check_pick(target, dtype, uniform):
    given = {"x": logits(dtype), "uniform": uniform and np.full((2, 2), uniform, np.float32)}
    (tokens,) = target.run(as_function(sampling.PICK, 0.7), **given)
    np.testing.assert_array_equal(tokens, expected_of(sampling.PICK, 0.7, given))


def check_sample(name, dtype):
    """One C++ kernel, for builds that are too slow to run all of the tests above."""
    if name == "gated_norm":
        check_norm(NATIVE, dtype, (2, 3, 4, 37), True, (37,), norm.Options(0.5))
        check_norm(NATIVE, dtype, (2, 3, 37), True, None, norm.Options(0.5, "gelu", centered=True))
    elif name == "rope":
        check_rope(NATIVE, dtype, [3, 17], None, rope.Options(18, False, 1e4))
    elif name == "logsumexp":
        check_logsumexp(NATIVE, dtype, [[0, 2499, -1], [1023, 1024, 7]])
    elif name == "keep_top":
        check_keep_top(NATIVE, dtype, Top(mass=0.31))
    else:
        check_pick(NATIVE, dtype, 0.5001)
