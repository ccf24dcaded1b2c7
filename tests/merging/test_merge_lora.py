import jax
import numpy as np
import pytest

import mlxkernels as mk
from tests.support import arrays, processes


@pytest.mark.parametrize("kind", arrays.TYPES)
@pytest.mark.parametrize("dtype", arrays.DTYPES)
@pytest.mark.parametrize("experts", [(), (3,)])
def test_one_rounding_of_the_exact_sum(kind, dtype, experts):
    """With small whole numbers float32 is exact, and 16 bits are not."""
    random, shapes = np.random.default_rng(0), [(7, 5), (9, 5), (7, 9)]
    weight, a, b = given = [
        random.integers(-99, 99, (*experts, *s)).astype(arrays.DTYPES[dtype]) for s in shapes
    ]
    exact = weight.astype(float) + 0.25 * b.astype(float) @ a.astype(float)
    inputs = [arrays.to_library(x.copy(), kind) for x in given]
    merged = mk.merge_lora(*inputs, 0.25)
    assert isinstance(merged, arrays.TYPES[kind])
    np.testing.assert_array_equal(arrays.to_numpy(merged), exact.astype(weight.dtype), strict=True)
    np.testing.assert_array_equal(arrays.to_numpy(inputs[0]), weight)


def test_the_factors_go_to_the_weight_s_device():
    code = """
        import jax, mlxkernels as mk
        first, second = jax.devices("cpu")
        x = jax.numpy.ones((2, 2))
        a = jax.device_put(x, first)
        print(mk.merge_lora(jax.device_put(x, second), a, a, 1.0).devices() == {second})
    """
    assert processes.python(code, JAX_NUM_CPU_DEVICES="2") == "True"


def test_mistakes():
    x = np.ones((4, 4), np.float32)
    with pytest.raises(ValueError, match=r"b has shape \(4, 4\); expected \[out=4, r=2\]"):
        mk.merge_lora(x, x[:2], x, 1.0)
    with pytest.raises(TypeError, match="weight has dtype uint32"):
        mk.merge_lora(x.astype(np.uint32), x, x, 1.0)
    with pytest.raises(TypeError, match="a is from JAX"):
        mk.merge_lora(x, jax.numpy.array(x), x, 1.0)
