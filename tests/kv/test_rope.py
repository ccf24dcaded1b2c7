"""`mk.Rope` applied by itself, against complex numbers in float64."""

import re

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from tests.support import arrays
from tests.support.cases import full
from tests.support.kv_cases import noise
from tests.support.oracle import relative_rms
from tests.support.oracles import attention as oracle

XPOS = mk.Rope(interleaved=True, xpos_scale_base=64.0, xpos_offset=20.0)
ROPES = [mk.Rope(), mk.Rope(dims=6, periods=[1.0, 7.0, 90.0], scale=0.25), XPOS]
X = noise(2, 9, 3, 16)


def exact(rope, x, positions, keys=False, transposed=False):
    """`positions` is [B, T]. The transposed map takes a cotangent to the gradient."""
    dims, y = rope.dims or x.shape[3], np.array(x, float)
    pair, positions = np.arange(dims // 2), np.array(positions)[..., None, None]
    first, second = (2 * pair, 2 * pair + 1) if rope.interleaved else (pair, pair + dims // 2)
    periods = np.array(rope.periods or rope.base ** (2 * pair / dims))
    factor = np.exp((-1j if transposed else 1j) * rope.scale * positions / periods)
    if rope.xpos_scale_base:
        power = (positions - rope.xpos_offset) / rope.xpos_scale_base
        base = (2 * pair / dims + rope.xpos_gamma) / (1 + rope.xpos_gamma)
        factor = factor * base ** (-power if keys else power)
    turned = (y[..., first] + 1j * y[..., second]) * factor
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


@pytest.mark.parametrize("kind", ["numpy", "mlx", full("jax")])
@pytest.mark.parametrize("rope", ROPES, ids=["plain", "scaled", "xpos"])
def test_offsets_and_packing(kind, rope):
    x, steps = arrays.to_library(X, kind), np.arange(9)
    assert isinstance(rope(x), arrays.TYPES[kind])
    assert relative_rms(rope(x), exact(rope, X, [steps])) < 1e-6
    assert relative_rms(rope(x, 5, keys=True), exact(rope, X, [steps + 5], keys=True)) < 1e-6
    for offset in ([-3, 70], arrays.to_library(np.int32([-3, 70]), kind)):
        assert relative_rms(rope(x, offset), exact(rope, X, [steps - 3, steps + 70])) < 1e-6
    edges = arrays.to_library(np.int32([0, 2, 2, 9]), kind)
    restarted = exact(rope, X[:1], [[0, 1, *range(7)]])
    assert relative_rms(rope(x[:1], cu_seqlens=edges), restarted) < 1e-6
    continued = exact(rope, X[:1], [[4, 5, *range(30, 37)]])
    assert relative_rms(rope(x[:1], [4, 0, 30], cu_seqlens=edges), continued) < 1e-6
    assert rope(x[:, :0]).shape == (2, 0, 3, 16)
    narrow = arrays.to_library(noise(2, 9, 3, 16, dtype="bfloat16"), kind)
    assert rope(narrow).dtype == narrow.dtype


@pytest.mark.parametrize(
    ("library", "trace"),
    [(mx, mx.checkpoint), full(mx, mx.compile), full(jax, jax.jit)],
    ids=["checkpoint", "compile", "jit"],
)
@pytest.mark.parametrize(
    ("rope", "late"), [(ROPES[0], 123_456_789), (XPOS, 300)], ids=["late", "xpos"]
)
def test_gradients_at_traced_positions(library, trace, rope, late):
    given = X[:1], noise(1, 9, 3, 16, seed=1), np.int32([-1, 0, late]), np.int32([0, 2, 2, 9])
    x, weights, *traced = (arrays.to_library(x, "mlx" if library is mx else "jax") for x in given)
    positions = [[-1, 0, *range(late, late + 7)]]

    def turned(x, offset, edges):
        return rope(x, offset, keys=True, cu_seqlens=edges)

    assert relative_rms(trace(turned)(x, *traced), exact(rope, x, positions, True)) < 2e-6
    gradient = library.grad(lambda *inputs: (trace(turned)(*inputs) * weights).sum())(x, *traced)
    assert relative_rms(gradient, exact(rope, weights, positions, True, transposed=True)) < 2e-6


@pytest.mark.parametrize("rope", ROPES, ids=["plain", "scaled", "xpos"])
def test_it_is_what_a_cache_does(rope):
    cache, x = mk.KVCache(2, 3, 16, format="float16", rope=rope), mx.array(X)
    cache.append(x, x)
    k, v = map(np.array, cache.dequantize())
    assert relative_rms(k, rope(x, keys=True)) < 3e-4
    expected = oracle.attention(np.array(rope(x[:, :2], 7)), k, v, causal=True)[0]
    assert relative_rms(cache.attend(x[:, :2]), expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0]}, ValueError, "x has shape (9, 3, 16); expected [B, T, H, D]"),
        ({"x": X[..., :5]}, ValueError, "rope turns 5 channels"),
        ({"offset": [1, 2, 3]}, ValueError, "offset has shape (3,); expected [B=2]"),
        ({"offset": 1.5}, TypeError, "an entry of offset is a float"),
        ({"offset": np.ones(2)}, TypeError, "offset has dtype float64"),
        ({"offset": 10_000}, ValueError, "xPos scales these positions by up to e^195.5"),
        ({"x": np.float16(X), "offset": 600}, ValueError, "xPos scales these positions"),
        ({"cu_seqlens": np.int32([0, 9])}, ValueError, "cu_seqlens packs one row"),
    ],
)
def test_mistakes(change, error, message):
    with pytest.raises(error, match=re.escape(f"[Rope] {message}")):
        XPOS(**{"x": X} | change)
