"""An `mk.KVCache` on one target, inputs for it, and its comparison with plain attention."""

import numpy as np

import mlxkernels as mk
from tests.support import arrays, executions
from tests.support.oracle import relative_rms
from tests.support.oracles import attention as oracle
from tests.support.targets import AUTOMATIC

TARGETS = [target for target in AUTOMATIC if not target.jit and target.backend != "cuda-sim"]
# Relative RMS error of a round trip of normal noise. Zeros have an error of 1.
ERRORS = {"bfloat16": 2e-3, "float16": 2.5e-4, "fp8": 3e-2, "int8": 7e-3, "int4": 9.5e-2}


def noise(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(arrays.DTYPES[dtype])


class Cache:
    """From NumPy to NumPy, on one target."""

    def __init__(self, target, *sizes, **options):
        self.target, self.cache = target, mk.KVCache(*sizes, backend=target.backend, **options)

    def __getattr__(self, name):
        def method(*given, **options):
            with self.target.preference(), executions.recording() as ran:
                results = getattr(self.cache, name)(
                    *(arrays.to_library(x, self.target.kind) for x in given), **options
                )
            assert bool(ran) == (name in ("append", "attend"))
            assert not self.target.backend or {x.backend for x in ran} <= {self.target.backend}
            assert self.target.variant == "automatic" or {x.variant for x in ran} <= {
                self.target.variant
            }
            return results and list(map(arrays.to_numpy, results))

        return method


def assert_round_trip(got, given, format):
    assert relative_rms(got, given) < ERRORS[format]
    assert not relative_rms(0 * got, given) < ERRORS[format]


def assert_attends(cache, q, lengths=None, **options):
    """Against plain attention on each row's own stored keys, laid out contiguously."""
    (y, lse), (k, v) = (
        cache.attend(q, lengths=lengths, return_lse=True, **options),
        cache.dequantize(),
    )
    exact, plain = np.zeros((2, *y.shape))
    for b, (n, held) in enumerate(
        zip(lengths or [q.shape[1]] * len(q), cache.cache.lengths, strict=True)
    ):
        case = {
            "q": q[b : b + 1, :n],
            "k": k[b : b + 1, :held],
            "v": v[b : b + 1, :held],
            "causal": True,
        } | options
        exact[b, :n], want, _ = oracle.attention(**case)
        plain[b, :n] = oracle.plain(cache.target, **case)[0]
        oracle.assert_lse(lse[b, :, :n], want[0])
    assert y.dtype == q.dtype
    oracle.assert_as_good(y, exact, plain)


def check_ragged_prefill_and_decode(target, format, dtype, Hk, page_size):
    cache, lengths = Cache(target, 3, Hk, 64, format=format, page_size=page_size), [37, 0, 16]
    k, v, q = (noise(3, 38, H, 64, seed=H + i, dtype=dtype) for i, H in enumerate((Hk, Hk, 4)))
    held = np.arange(38) <= np.array(lengths)[:, None]
    junk = [
        np.where(np.roll(held, -1, 1)[..., None, None], x, np.nan).astype(x.dtype)[:, :37]
        for x in (k, v)
    ]
    cache.append(*junk, lengths=lengths)
    assert_attends(cache, q[:, :37], lengths)
    cache.append(*(x[range(3), lengths][:, None] for x in (k, v)))
    assert cache.cache.lengths == [38, 1, 17]
    for got, given in zip(cache.dequantize(), (k, v), strict=True):
        assert_round_trip(got, given.astype(float) * held[..., None, None], format)
    assert_attends(cache, q[:, :1], num_splits=3)
    assert_attends(cache, q[:, :1], window=(5, 0), softcap=3.0)


def biased(*shape, seed=0):
    """Normal keys, plus a bias of norm 600 on four channels."""
    keys = noise(*shape, seed=seed)
    keys[..., [3, 17, 64, 100]] += [300, -300, 300, 300]
    return keys
