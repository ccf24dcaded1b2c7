"""`mk.KVCache` in every format, on every back end."""

import copy
import pickle
import random
import re

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from tests.support import arrays
from tests.support.cases import full
from tests.support.kv_cases import (
    ERRORS,
    TARGETS,  # noqa: F401
    Cache,
    assert_attends,
    assert_round_trip,
    check_ragged_prefill_and_decode,
    noise,
)
from tests.support.oracle import relative_rms
from tests.support.targets import Target

every_format = pytest.mark.parametrize("format", ERRORS)


def mixed(x):
    """In float64, by the matrix that a quantized cache multiplies each group of 64 channels by."""
    signs = np.ones(1)
    others, hadamard = signs, np.ones((1, 1))
    for _ in range(6):
        signs, others = np.r_[signs, others], np.r_[signs, -others]
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    return np.float64(x) @ (np.outer(signs, signs) * hadamard / 8)


@pytest.mark.parametrize("format", [name if name == "int4" else full(name) for name in ERRORS])
@pytest.mark.targets(where=lambda target: target.kind == "jax", quick=bool)
def test_jax_arrays(target, format):
    check_ragged_prefill_and_decode(target, format, "bfloat16", 2, 16)


@every_format
@pytest.mark.targets(where=lambda target: target.kind == "mlx")
@pytest.mark.parametrize(
    ("dtype", "Hk", "page_size"),
    [("bfloat16", 2, 16), full("float32", 1, 1), full("float16", 4, 7), full("float32", 2, 256)],
)
def test_ragged_prefill_and_decode(target, format, dtype, Hk, page_size):
    check_ragged_prefill_and_decode(target, format, dtype, Hk, page_size)


@pytest.mark.parametrize(("D", "group"), [(80, None), full(128, 128), full(256, 32)])
@pytest.mark.parametrize("format", ["int4", full("fp8"), full("int8")])
def test_head_and_group_sizes(target, format, D, group):
    cache, k = Cache(target, 1, 1, D, format=format, group_size=group), noise(1, 70, 1, D)
    cache.append(k, -k)
    assert relative_rms(cache.dequantize()[1], -k) < 1.1 * ERRORS[format]
    assert_attends(cache, noise(1, 2, 3, D))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_integer_formats_are_mlx_s_and_no_less_accurate(target, bits):
    cache, k = Cache(target, 1, 2, 64, format=f"int{bits}"), noise(1, 64, 2, 64, dtype="bfloat16")
    cache.append(k, k)
    words, scales, biases = (
        mx.array(arrays.to_library(arrays.to_numpy(x), "mlx")) for x in cache.cache._pool.arrays[:3]
    )
    theirs = mx.dequantize(words, scales.astype(mx.float32), biases.astype(mx.float32), 64, bits)
    ours = cache.dequantize()[0]
    assert relative_rms(mixed(theirs.swapaxes(1, 2)), ours) < 1e-6
    stock = mx.dequantize(
        *mx.quantize(arrays.to_library(k, "mlx"), 64, bits), group_size=64, bits=bits
    )
    assert relative_rms(ours, k) < relative_rms(arrays.to_numpy(stock), k)


def test_fp8_rounds_to_e4m3(target):
    """A group with a mean of 0 and a greatest value of 448 has a scale of 1."""
    sizes = np.float32(2.0 ** np.linspace(-11, 8.8, 31 * 16)).reshape(1, 16, 1, 31)
    half = np.concatenate([sizes, np.full((1, 16, 1, 1), 448, "f")], axis=3)
    k, cache = (
        np.stack([half, -half], axis=4).reshape(1, 16, 1, 64),
        Cache(target, 1, 1, 64, format="fp8"),
    )
    cache.cache._options = cache.cache._options._replace(mixed=False)
    cache.append(k, k)
    np.testing.assert_array_equal(
        cache.dequantize()[0], k.astype(ml_dtypes.float8_e4m3fn).astype("f")
    )


@pytest.mark.parametrize("format", ["fp8", "int8", "int4"])
def test_constant_huge_tiny_and_nan_groups(target, format):
    cache, k = Cache(target, 1, 2, 64, format=format), noise(1, 37, 2, 64, dtype="bfloat16")
    k[0, 0], k[0, 1], k[0, 36, 1, 5] = 0, 3, np.nan
    k[0, 2:10] *= ml_dtypes.bfloat16(1e30)
    k[0, 10:18] *= ml_dtypes.bfloat16(1e-30)
    cache.append(k, k)
    got = cache.dequantize()[0]
    assert not got[0, 0].any()
    for part in (slice(1, 2), slice(2, 10), slice(10, 18)):
        assert relative_rms(got[0, part], k[0, part]) < 1.2 * ERRORS[format]
    assert np.isnan(got[0, 36, 1, 5])
    cache.trim(1)  # the NaN stays in the page, past the row's end
    assert np.isfinite(cache.attend(noise(1, 1, 4, 64) * 0, return_lse=True)[0]).all()


PERIODS = np.float32(np.geomspace(1, 9000, 32))


@pytest.mark.parametrize(
    ("rope", "stock"),
    [
        ({}, {}),
        ({"interleaved": True, "base": 500.0}, {"traditional": True, "base": 500.0}),
        ({"dims": 20, "scale": 0.25}, {"dims": 20, "scale": 0.25}),
        ({"dims": 20, "interleaved": True}, {"dims": 20, "traditional": True}),
        ({"periods": PERIODS}, {"freqs": mx.array(PERIODS), "base": None}),
        ({"xpos_scale_base": 32.0, "xpos_offset": 9.0, "interleaved": True}, {"traditional": True}),
    ],
    ids=["split", "adjacent", "partial-scaled", "partial-adjacent", "periods", "xpos"],
)
def test_rope_at_each_row_s_position(target, rope, stock):
    def turned(x, offsets, sign):
        options = {"dims": 64, "traditional": False, "base": 10000.0, "scale": 1.0} | stock
        x = np.array(
            mx.fast.rope(mx.array(x).swapaxes(1, 2), offset=mx.array(offsets), **options).swapaxes(
                1, 2
            )
        )
        power = (
            sign * (np.add.outer(offsets, range(x.shape[1])) - 9.0) / 32 * ("xpos_offset" in rope)
        )
        return np.float32(x * ((np.arange(64) // 2 / 32 + 0.4) / 1.4) ** power[..., None, None])

    ours, by_hand = (
        Cache(target, 2, 2, 64, format="float16", rope=mk.Rope(**rope)),
        Cache(target, 2, 2, 64, format="float16"),
    )
    for seed, (offsets, lengths) in enumerate([([0, 0], [9, 2]), ([9, 2], [5, 9])]):
        k, q = noise(2, 9, 2, 64, seed=seed), noise(2, 9, 4, 64, seed=seed)
        ours.append(k, k, lengths=lengths)
        by_hand.append(turned(k, offsets, -1), k, lengths=lengths)
    for got, want in zip(ours.dequantize(), by_hand.dequantize(), strict=True):
        assert relative_rms(got, want) < 1e-4
    options = {"lengths": lengths, "return_lse": True}
    assert (
        relative_rms(
            ours.attend(q, **options)[0], by_hand.attend(turned(q, offsets, 1), **options)[0]
        )
        < 1e-4
    )


@pytest.mark.parametrize(("kind", "steps"), [("numpy", 300), ("mlx", 100), ("jax", 12)])
def test_forks_trims_and_appends_never_disturb_each_other(kind, steps):
    """Each token's value names it, and lists of those names are the oracle."""
    draw, names = random.Random(0), iter(range(10**6))
    live = [(mk.KVCache(2, 1, 2, format="float16", page_size=4, max_pages=150), [[], []])]
    for _ in range(steps):
        cache, rows = draw.choice(live)
        action = draw.choice(["append", "append", "trim", "fork"])
        if action == "append":
            new, counts = (
                [[next(names) % 2000 for _ in range(6)] for _ in rows],
                [draw.randint(0, 6) for _ in rows],
            )
            x = arrays.to_library(np.float32(new)[..., None, None].repeat(2, 3), kind)
            cache.append(x, -x, lengths=counts)
            for row, more, n in zip(rows, new, counts, strict=True):
                row += more[:n]
        elif action == "trim":
            cache.trim(counts := [draw.randint(0, len(row)) for row in rows])
            for row, n in zip(rows, counts, strict=True):
                del row[len(row) - n :]
        else:
            indices = draw.choices(range(len(rows)), k=draw.randint(1, 3))
            live = [*live[-3:], (cache.fork(indices), [list(rows[i]) for i in indices])]
        for cache, rows in live:
            assert cache.lengths == list(map(len, rows))
            values = np.array(cache.dequantize()[1])[:, :, 0, 0]
            assert [(-values[b, : len(row)]).tolist() for b, row in enumerate(rows)] == rows


def test_a_fork_shares_pages_and_a_full_cache_keeps_its_contents():
    cache, k = mk.KVCache(1, 1, 16, page_size=4, max_pages=4), noise(3, 10, 1, 16)
    cache.append(k[:1], k[:1])
    size, forks, before = cache.nbytes, cache.fork([0, 0, 0]), cache.dequantize()
    assert size == forks.nbytes == 3 * 4 * 16 * 2 * 2
    with pytest.raises(MemoryError, match="needs 3 more pages, and 1 of max_pages=4 are left"):
        forks.append(k[:, :1], k[:, :1])
    forks.append(k[:, :1], k[:, :1], lengths=[0, 1, 0])
    assert forks.lengths == [10, 11, 10]
    with pytest.raises(MemoryError):
        cache.append(k[:1, :1], k[:1, :1])
    np.testing.assert_equal(copy.deepcopy(cache).dequantize(), before)
    del forks
    cache.append(k[:1, :6], k[:1, :6])


def test_an_empty_cache_gives_zero():
    assert not mk.KVCache(2, 1, 16).attend(noise(2, 3, 2, 16)).any()


def test_misuse_raises_and_keeps_the_contents():
    cache, k = mk.KVCache(2, 2, 32, format="int8"), mx.array(noise(2, 5, 2, 32))
    cache.append(k, k)
    before = np.array(cache.dequantize())
    for call, error, message in [
        (
            lambda: cache.append(k[:1], k[:1]),
            ValueError,
            "k has shape (1, 5, 2, 32); expected [B=2, T, Hk=2, D=32]",
        ),
        (lambda: cache.append(k, k[:, :4]), ValueError, "v has shape (2, 4, 2, 32)"),
        (
            lambda: cache.append(k, k, lengths=[6, 0]),
            ValueError,
            "an entry of lengths is 6; expected 0 to 5",
        ),
        (
            lambda: cache.append(k, k, lengths=[1]),
            ValueError,
            "lengths has 1 entries; expected B=2",
        ),
        (
            lambda: cache.append(np.array(k), np.array(k)),
            TypeError,
            "holds MLX arrays, and was given NumPy",
        ),
        (lambda: mx.compile(lambda k: cache.append(k, k) or k)(k), TypeError, "k or v is traced"),
        (
            lambda: cache.attend(mx.zeros((2, 1, 3, 32))),
            ValueError,
            "q has 3 heads, which is not a multiple",
        ),
        (
            lambda: mx.grad(lambda q: cache.attend(q).sum())(k),
            mk.UnsupportedError,
            "cannot be differentiated",
        ),
        (lambda: pickle.dumps(cache), TypeError, "a cache cannot be pickled"),
        (lambda: cache.trim([1, 6]), ValueError, "cannot trim [1, 6] tokens from rows of [5, 5]"),
        (lambda: cache.fork([2]), ValueError, "a row is 2; expected 0 to 1"),
        (lambda: mk.KVCache(1, 1, 40, format="int4"), ValueError, "divides head_dim=40"),
        (lambda: mk.KVCache(1, 1, 32, format="nf4"), ValueError, "format is 'nf4'"),
        (lambda: mk.KVCache(1, 1, 32, rope=mk.Rope(dims=64)), ValueError, "rope turns 64 channels"),
        (
            lambda: mk.KVCache(1, 1, 32, rope=mk.Rope(periods=[1, 2])),
            ValueError,
            "rope has 2 periods",
        ),
        (lambda: mk.Rope(base=0), ValueError, "base is 0; expected above 0"),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            call()
        np.testing.assert_array_equal(cache.dequantize(), before)


@pytest.mark.parametrize("broken", [None, "kv_quantize_rows", "attention_merge"])
def test_first_use_on_a_gpu(gpu, recwarn, broken):
    gpu.faults = {broken: "broken"} if broken else {}
    cache, k = Cache(Target(None, "automatic", "mlx"), 1, 2, 64, format="int4"), noise(1, 40, 2, 64)
    cache.append(k, k)
    assert_round_trip(cache.dequantize()[0], k, "int4")
    assert_attends(cache, noise(1, 1, 4, 64, dtype="float16"), num_splits=2)
    assert any("Stepping down" in str(warning.message) for warning in recwarn) == bool(broken)
