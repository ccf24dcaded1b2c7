"""MLX's attention under the patch on a CPU, against stock."""

import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from tests.support.oracle import relative_rms
from tests.support.running import ops_in

pytestmark = pytest.mark.skipif(
    mx.metal.is_available() or mx.default_device() != mx.cpu,
    reason="on a GPU or a Mac, the patch leaves these parts to MLX",
)


def attention_calls():
    q, (k, v) = mx.random.normal((2, 4, 5, 16)), mx.random.normal((2, 2, 2, 150, 16))
    holes = mx.random.uniform(shape=(2, 4, 5, 150)) < 0.5
    for mask in (None, "causal", holes[:, :1], holes[0, 0], holes[:, :1, :1], holes[0, 0, 0]):
        yield True, (q, k, v), {"mask": mask}
    yield True, (q, k, v), {"sinks": mx.array([1.0, 5.0, -2.0, 9.0])}
    yield False, (q, k, v), {"mask": holes}
    yield False, (q, k, v), {"mask": holes[0, 0] * 2.0}
    yield False, (q, k, v), {"stream": mx.cpu}


def test_attention_with_any_mask_gives_stocks_results_and_gradients(calls):
    def results(arrays, options):
        def attend(*x):
            return mx.fast.scaled_dot_product_attention(*x, scale=0.3, **options)

        (y,), gradients = mx.vjp(attend, arrays, [arrays[0]])
        return [y, *gradients]

    for is_ours, arrays, options in attention_calls():
        calls.clear()
        expected = results(arrays, options)
        with mk.patch():
            for got, wanted in zip(results(arrays, options), expected, strict=True):
                assert relative_rms(got, wanted) < 1e-5
        assert bool(calls) == is_ours


@pytest.mark.parametrize("Tq", [1, 9])
def test_attention_with_an_additive_mask_gives_stocks_results(calls, Tq):
    q, (k, v) = mx.random.normal((2, 4, Tq, 16)), mx.random.normal((2, 2, 2, 150, 16))
    added = mx.random.normal((2, 4, Tq, 150))
    added = mx.where(added < -1, mx.finfo(mx.float32).min, added)
    masks = added, added[:, :1], added[0], added[0, 0, 0], mx.maximum(added, 0).astype(mx.float16)
    expected = [
        mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask=mask) for mask in masks
    ]
    with mk.patch():
        attend = mx.fast.scaled_dot_product_attention
        for mask, wanted in zip(masks, expected, strict=True):
            calls.clear()
            assert relative_rms(attend(q, k, v, scale=0.3, mask=mask), wanted) < 1e-5
            assert calls
        with pytest.raises(ValueError, match="Mask type must promote"):
            attend(*(x.astype(mx.float16) for x in (q, k, v)), scale=0.3, mask=added)


def test_a_sink_takes_all_the_weight_of_a_query_that_sees_no_key():
    x, hidden = mx.ones((1, 1, 1, 32)), mx.array([-np.inf])
    with mk.patch():
        y = mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0, mask=hidden, sinks=mx.zeros(1))
    assert not y.any()


def test_float32_queries_on_16_bit_values_as_in_stablelm(calls):
    q, k, v = mx.random.normal((3, 1, 2, 5, 16))
    given = q, k, v.astype(mx.bfloat16)
    expected = mx.fast.scaled_dot_product_attention(*given, scale=0.25)
    with mk.patch():
        got = mx.fast.scaled_dot_product_attention(*given, scale=0.25)
    assert got.dtype == expected.dtype
    assert relative_rms(got, expected) < 1e-5
    assert "attention" in ops_in(calls)
