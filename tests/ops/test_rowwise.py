"""The private row-wise ops on every kernel, against float64."""

import numpy as np
import pytest

from mlxkernels.ops.rowwise import logsumexp, norm, rope, sampling
from mlxkernels.ops.rowwise.sampling import Top
from tests.support import arrays
from tests.support.rowwise_cases import (
    as_function,
    check_keep_top,
    check_logsumexp,
    check_norm,
    check_pick,
    check_rope,
    noise,
)
from tests.support.targets import targets_of

TARGETS = targets_of("gated_norm")
every_dtype = pytest.mark.parametrize("dtype", arrays.DTYPES)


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
    check_norm(target, dtype, shape, has_gate, weight, options)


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
    check_rope(target, dtype, offset, periods, options)


@every_dtype
@pytest.mark.parametrize("targets", [None, [[0, 2499, -1], [1023, 1024, 7]]])
def test_logsumexp_and_cross_entropy(target, dtype, targets):
    check_logsumexp(target, dtype, targets)


def test_logsumexp_keeps_what_is_not_finite(target):
    x = noise((1, 3, 1100))
    x[0, 0], x[0, 1, 1050], x[0, 2, 3] = -np.inf, np.inf, np.nan
    (y,) = target.run(as_function(logsumexp.OP, None), x=x)
    np.testing.assert_array_equal(y, [[-np.inf, np.inf, np.nan]])


@every_dtype
@pytest.mark.parametrize("top", [Top(1), Top(40), Top(1299), Top(mass=0.31), Top(mass=0.97)])
def test_keeping_the_likeliest(target, dtype, top):
    check_keep_top(target, dtype, top)


@every_dtype
@pytest.mark.parametrize("uniform", [None, 0.1234, 0.5001, 0.9003])
def test_picking_a_token(target, dtype, uniform):
    check_pick(target, dtype, uniform)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_a_token_that_is_ruled_out_is_never_drawn(target, uniform):
    x = np.full((1, 1, 3000), -np.inf, np.float32)
    x[..., 1500:1600] = noise(100)
    given = {"x": x, "uniform": np.full((1, 1), uniform, np.float32)}
    assert 1500 <= target.run(as_function(sampling.PICK, 1.0), **given)[0].item() < 1600
