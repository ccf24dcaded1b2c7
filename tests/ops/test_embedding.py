"""The lookup of tokens on every kernel."""

import numpy as np
import pytest

from mlxkernels.ops.rowwise import embedding
from tests.support import embedding_cases
from tests.support.rowwise_cases import as_function, noise, wide
from tests.support.targets import targets_of

TARGETS = targets_of("embedding")


@pytest.mark.parametrize(
    ("dtype", "bits", "group"),
    [("bfloat16", 4, 64), ("float16", 3, 32), ("float32", 6, 128), ("float32", 8, 32)],
)
def test_a_quantized_table(target, dtype, bits, group):
    embedding_cases.check(target, dtype, bits, group)


def test_a_dense_table_gives_nan_for_a_token_that_does_not_exist(target):
    table, tokens = noise((11, 37), "bfloat16"), np.array([[10, 11, -11, -12]], np.int32)
    (y,) = target.run(as_function(embedding.OP, None), x=tokens, weight=table)
    np.testing.assert_array_equal(wide(y[0, ::2]), wide(table[[10, 0]]))
    assert np.isnan(wide(y[0, 1::2])).all()
