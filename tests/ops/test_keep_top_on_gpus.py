"""Top-k and top-p in the GPU's kernel, against float64."""

import numpy as np
import pytest

from mlxkernels.ops.rowwise.sampling import KEEP_TOP, Top
from tests.support import arrays
from tests.support.cases import full
from tests.support.rowwise_cases import as_function, check_keep_top, noise, wide
from tests.support.targets import targets_of

TARGETS = [target for target in targets_of("keep_top") if target.has_gpu_kernels]


def kept_by(target, top, x):
    return wide(target.run(as_function(KEEP_TOP, top), x=x)[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", full("float16")])
@pytest.mark.parametrize("top", [Top(40), Top(mass=0.97), full(Top(1299)), full(Top(mass=0.31))])
def test_sharp_flat_and_equal_rows(target, dtype, top):
    check_keep_top(target, dtype, top)


@pytest.mark.parametrize(("V", "dtype"), [(70_004, "bfloat16"), full(50_257, "float16")])
def test_blocks_that_hold_several_likely_logits(target, V, dtype):
    row = 3 * noise(V)
    row[[5, 6, 7, 32_773, V - 1]] = 12
    x = row.astype(arrays.DTYPES[dtype])[None, None]
    row = wide(x).ravel()
    order = np.argsort(-row, kind="stable")
    for number in (4, 9000):
        stays = np.isfinite(kept_by(target, Top(number), x))
        np.testing.assert_array_equal(np.flatnonzero(stays), np.sort(order[:number]))
    summed = np.cumsum(np.exp(row[order]))
    least = row[order[np.searchsorted(summed, 0.9 * summed[-1])]]
    expected = np.where(row < least, -np.inf, row)
    np.testing.assert_array_equal(kept_by(target, Top(mass=0.9), x).ravel(), expected)


@pytest.mark.parametrize("top", [Top(2), Top(mass=0.6)])
def test_rows_that_are_not_finite_and_zeros_of_both_signs(target, top):
    inf, nan = np.inf, np.nan
    rows = [[1, nan, 3, 2], [1, inf, 3, inf], [-inf] * 4, [-1, -0.0, 0.0, -2]]
    expected = [rows[0], [-inf, inf, -inf, inf], rows[2], [-inf, 0, 0, -inf]]
    x = np.array([rows], arrays.DTYPES["bfloat16"])
    np.testing.assert_array_equal(kept_by(target, top, x), [expected])
