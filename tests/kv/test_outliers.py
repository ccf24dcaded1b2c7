"""A quantized cache on keys like those of real models, and RoPE that outgrows a format."""

import numpy as np
import pytest

import mlxkernels as mk
from tests.support.kv_cases import TARGETS, Cache, assert_attends, biased, noise  # noqa: F401
from tests.support.oracle import relative_rms
from tests.support.oracles import attention as oracle
from tests.support.targets import NATIVE

LIMITS = {"int8": 0.02, "fp8": 0.1, "int4": 0.2}


@pytest.mark.parametrize("format", LIMITS)
@pytest.mark.parametrize("first", [256, 1])
def test_keys_with_a_large_bias(target, format, first):
    k, v, q = biased(1, 256, 1, 128), noise(1, 256, 1, 128, seed=1), noise(1, 8, 2, 128, seed=2)
    cache = Cache(target, 1, 1, 128, format=format)
    for part in filter(len, np.split(np.arange(256), [first])):
        cache.append(k[:, part], v[:, part])
    y, lse = cache.attend(q, return_lse=True)
    wanted, wanted_lse, _ = oracle.attention(q=q, k=k, v=v, causal=True)
    assert relative_rms(y, wanted) < LIMITS[format]
    np.testing.assert_allclose(lse, wanted_lse, atol=LIMITS[format])
    assert np.std(cache.dequantize()[0] - k) < LIMITS[format]


@pytest.mark.parametrize("queries", [1, 19])
def test_a_softcap_sees_the_scores_of_the_original_keys(target, queries):
    k, q = noise(2, 40, 2, 64), noise(2, queries, 6, 64, seed=2)
    k[0, ..., 3] += 20
    k[1, :, 1, 40] -= 30
    cache = Cache(target, 2, 2, 64, format="int8")
    cache.append(k, noise(2, 40, 2, 64, seed=1))
    assert_attends(cache, q, softcap=3.0, scale=0.2)


@pytest.mark.parametrize(("size", "first"), [(5000, 49), (25, 1)])
def test_a_first_key_unlike_the_others_does_not_spoil_them(size, first):
    k, cache = noise(1, 50, 1, 128), Cache(NATIVE, 1, 1, 128, format="int4")
    k[0, 0, 0, 7] = size
    for part in np.split(k, [first], axis=1):
        cache.append(part, part)
    assert relative_rms(cache.dequantize()[0][:, 1:], k[:, 1:]) < 0.1


def test_a_row_keeps_its_own_centre_through_forks_and_starts_anew_when_emptied():
    k, cache = biased(2, 20, 1, 128), mk.KVCache(2, 1, 128, format="int8", page_size=4)
    k[1] *= -1
    cache.append(k[:, :10], k[:, :10], lengths=[10, 0])
    cache.append(k[:, 10:], k[:, 10:])
    swapped = cache.fork([1, 0])
    swapped.trim([10, 0])
    swapped.append(k[:1, :3].repeat(2, 0), k[:1, :3].repeat(2, 0))
    held, wanted = swapped.dequantize()[0], np.r_[k[0], k[0, :3]]
    assert abs(held[0, :3] - k[0, :3]).max() < 0.1 > abs(held[1] - wanted).max()
    assert abs(cache.dequantize()[0][1, :10] - k[1, 10:]).max() < 0.1


@pytest.mark.parametrize(
    ("format", "rope", "fitting", "refused"),
    [
        ("float16", {"xpos_scale_base": 512.0}, 3600, 1200),
        ("bfloat16", {"xpos_scale_base": 32.0}, 1700, 100),
        ("float16", {"xpos_scale_base": 32.0, "xpos_offset": 300.0}, 0, 10),
    ],
)
def test_xpos_past_a_formats_range_is_refused(format, rope, fitting, refused):
    cache, k = mk.KVCache(1, 1, 16, format=format, rope=mk.Rope(**rope)), noise(1, 3600, 1, 16)
    cache.append(k[:, :fitting], k[:, :fitting])
    with pytest.raises(ValueError, match=f"xPos scales these keys .* {format} cannot hold"):
        cache.append(k[:, :refused], k[:, :refused])
    assert cache.lengths == [fitting]
    assert np.isfinite(cache.attend(k[:, :1])).all()
