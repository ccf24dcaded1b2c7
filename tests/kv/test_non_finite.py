"""NaN and infinity in a cache: they reach the queries that see them, and no others."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import base

import mlxkernels as mk
from mlxkernels.runtime import autotune
from tests.support.cases import full
from tests.support.kv_cases import TARGETS, Cache, biased, noise  # noqa: F401
from tests.support.oracles import attention as oracle
from tests.support.targets import NATIVE

FORMATS = ["bfloat16", "int4", full("float16"), full("fp8"), full("int8")]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [np.nan, full(np.inf), full(-np.inf)])
def test_it_reaches_only_the_queries_that_see_it(target, format, value):
    """A window hides an early value from some queries, and causality a late value and key."""
    k, v, q = noise(2, 40, 2, 64), noise(2, 40, 2, 64, seed=1), noise(2, 9, 4, 64, seed=2)
    v[0, 24, 0] = v[0, 38, 1] = k[1, 37, 0] = value
    cache = Cache(target, 2, 2, 64, format=format, page_size=16)
    cache.append(k, v)
    y, lse = cache.attend(q, window=(10, 0), return_lse=True)
    visible = np.stack([oracle.seen(9, 40, window=(10, 0))] * 2)
    wanted = oracle.query_by_query(q, *cache.dequantize(), visible)
    np.testing.assert_equal(
        np.isfinite(y), np.isfinite(oracle.query_by_query(q, k, v, visible)["y"])
    )
    oracle.assert_finite_alike(y, wanted["y"])
    oracle.assert_lse_alike(lse, wanted["lse"])


@pytest.mark.parametrize("format", FORMATS)
def test_a_broken_key_gives_nan_and_a_padded_query_zero(target, format):
    """Row 0 has one key, of -inf. Row 1 has a value of NaN, and a padded query of NaN."""
    k, v, q = noise(2, 2, 1, 64), noise(2, 2, 1, 64, seed=1), np.ones((2, 2, 1, 64), "f")
    k[0, 0, 0, 3], v[1, 0], q[1, 1] = -np.inf, np.nan, np.nan
    cache = Cache(target, 2, 1, 64, format=format)
    cache.append(k, v, lengths=[1, 1])
    y, lse = cache.attend(q, lengths=[1, 1], return_lse=True)
    assert np.isnan(y[:, 0]).all()
    assert np.isnan(lse[0, 0, 0])
    assert not y[:, 1].any()
    assert (lse[..., 1] == -np.inf).all()


@pytest.mark.parametrize("broken", [0, 1])
def test_a_nan_among_the_first_keys_does_not_cost_the_others_their_centre(broken):
    k, cache = biased(1, 20, 1, 128), Cache(NATIVE, 1, 1, 128, format="int4")
    k[0, broken] = np.nan
    cache.append(k, noise(1, 20, 1, 128, seed=1))
    stored = cache.dequantize()[0]
    assert np.isnan(stored[0, broken]).all()
    assert np.std(np.delete(stored - k, broken, axis=1)) < 0.2


def check_mlx_lm_s_cache(bits):
    q = noise(1, 5, 4, 64)
    keys, values = (mx.quantize(mx.array(noise(1, 2, 9, 64, seed=s)), 64, bits) for s in (1, 2))
    values[1][0, 0, 7] = mx.nan  # a scale
    y = base.quantized_scaled_dot_product_attention(
        mx.array(q).swapaxes(1, 2), keys, values, 64**-0.5, "causal", 64, bits
    )
    k, v = (np.array(mx.dequantize(*x, 64, bits)).swapaxes(1, 2) for x in (keys, values))
    wanted = oracle.query_by_query(q, k, v, oracle.seen(5, 9, causal=True)[None])
    oracle.assert_finite_alike(y.swapaxes(1, 2), wanted["y"])


@pytest.mark.parametrize("bits", [4, full(8)])
def test_mlx_lm_s_quantized_cache_under_the_patch(patch, bits):
    check_mlx_lm_s_cache(bits)


@pytest.mark.all_kernels
def test_mlx_lm_s_own_attention_wins_no_race_where_it_would_leak(mac, monkeypatch):
    monkeypatch.setattr(autotune, "_race", lambda *arguments, **options: {"stock": 1e-6})
    with mk.patch():
        check_mlx_lm_s_cache(4)
