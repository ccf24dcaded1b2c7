"""`mk.attention` with a padding mask, on every back end."""

import re

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from tests.support import arrays
from tests.support.attention_cases import make, packed
from tests.support.cases import full
from tests.support.oracle import relative_rms
from tests.support.oracles import attention as oracle
from tests.support.targets import NATIVE, targets_of

TARGETS = targets_of("attention")


def padded(case):
    """Its rows have holes, padding on the left, padding on the right, and no key at all."""
    B, Tk = case["k"].shape[:2]
    keys, holes = np.arange(Tk), np.random.default_rng(2).random(Tk) < 0.6
    mask = np.stack([holes, keys >= 2 * Tk // 3, keys < Tk // 2, keys < 0])[:B]
    poisoned = {name: case[name].copy() for name in "kv"}
    for x in poisoned.values():
        x[~mask] = np.nan
    return case | poisoned | {"mask": mask}


def exact(q, k, v, mask, scale=None, softcap=None, num_splits=None, **masking):
    """y, the log-sum-exp and their pull-back, from each query alone on the keys that it sees."""
    seen = oracle.seen(q.shape[1], k.shape[1], **masking) & mask[:, None]
    y, lse = np.zeros((*q.shape[:3], v.shape[3])), np.full(q.shape[:3], -np.inf).swapaxes(1, 2)
    parts = []
    for b, i in np.argwhere(seen.any(axis=2)):
        keys = seen[b, i]
        found = oracle.attention(
            q[b, None, None, i], k[b, keys][None], v[b, keys][None], scale, softcap
        )
        y[b, i], lse[b, :, i] = found[0][0, 0], found[1][0, :, 0]
        parts.append((b, i, keys, found[2]))

    def pull_back(dy, d_lse):
        dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
        for b, i, keys, of_query in parts:
            found = of_query(dy[b, None, None, i], d_lse[b, :, i][None, :, None])
            dq[b, i] = found["q"][0, 0]
            dk[b, keys] += found["k"][0]
            dv[b, keys] += found["v"][0]
        return {"q": dq, "k": dk, "v": dv}

    return y, lse, pull_back


def check(target, case):
    y, lse, pull_back = exact(**case)
    random, dtype = np.random.default_rng(1), case["q"].dtype
    weights = random.standard_normal(y.shape).astype(dtype), random.standard_normal(lse.shape, "f")
    results, gradients = target.gradients(mk.attention, weights, **case, return_lse=True)
    limit = 1e-5 if dtype == np.float32 else 1e-2
    assert results[0].dtype == dtype
    assert relative_rms(results[0], y) < limit
    oracle.assert_lse(results[1], lse)
    for name, expected in pull_back(*weights).items():
        assert relative_rms(gradients[name], expected) < limit, name
    assert not gradients["k"][~case["mask"]].any()
    assert not gradients["v"][~case["mask"]].any()


@pytest.mark.parametrize(
    "case",
    [
        make(B=4, causal=True, window=(30, None), softcap=2.0),
        packed([0, 1, 1, 30, 33, 60], [0, 40, 45, 50, 50, 90], causal=True, dtype="bfloat16"),
        full(make(B=4)),
        full(make(1, 300, B=4, num_splits=5, dtype="float16")),
        full(make(70, 21, B=4, window=(3, 2))),
    ],
    ids=["local", "packed", "plain", "decode", "few-keys"],
)
def test_results_and_gradients(target, case):
    check(target, padded(case))


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        make(2100, 2100, H=1, Hk=1, D=8, B=2, causal=True),
        packed([0, 10, 1500], [0, 2099, 2100], H=1, Hk=1, D=8, causal=True),
    ],
    ids=["causal", "packed"],
)
@pytest.mark.targets(where=lambda target: target.variant == "ops" or target == NATIVE)
def test_no_block_that_holds_a_visible_key_is_skipped(target, case):
    case = padded(case)
    case["mask"][0], case["k"][0], case["v"][0] = True, *np.nan_to_num([case[n][0] for n in "kv"])
    check(target, case)


@pytest.mark.parametrize("sizes", [{}, {"Tq": 0}, {"Tk": 0}, {"B": 0}], ids=str)
@pytest.mark.parametrize("kind", ["numpy", "mlx", full("jax")])
def test_every_library_and_empty_arrays(kind, sizes):
    case = padded(make(**{"Tq": 5, "Tk": 9, "causal": True} | sizes))
    y = mk.attention(**arrays.all_to(kind, case))
    assert isinstance(y, arrays.TYPES[kind])
    np.testing.assert_allclose(arrays.to_numpy(y), exact(**case)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("library", "transform"),
    [full(mx, mx.compile), (mx, mx.checkpoint), full(jax, jax.jit)],
    ids=["compile", "checkpoint", "jit"],
)
def test_a_traced_mask(library, transform):
    case = padded(packed([0, 2, 2, 9], [0, 5, 6, 12], D=4, causal=True))
    given = arrays.all_to("mlx" if library is mx else "jax", case)
    y, lse, pull_back = exact(**case)

    def attend(k, mask, offsets):
        return mk.attention(**given | {"k": k, "mask": mask, "cu_seqlens_k": offsets})

    traced = given["k"], given["mask"], given["cu_seqlens_k"]
    dk = library.grad(lambda *inputs: transform(attend)(*inputs).sum())(*traced)
    assert relative_rms(dk, pull_back(np.ones(y.shape), np.zeros(lse.shape))["k"]) < 1e-5
    mapped = library.vmap(lambda mask: attend(traced[0], mask, traced[2]))(given["mask"][None])
    assert relative_rms(mapped[0], y) < 1e-5


@pytest.mark.parametrize("backend", [None, "mlx"])
def test_the_mask_is_not_evaluated(backend):
    given, before = arrays.all_to("mlx", make(B=1, causal=True)), mx.get_active_memory()
    large = mx.arange(2**22)
    y = mk.attention(**given, mask=large[None, :70] > 3, backend=backend)
    assert mx.get_active_memory() - before < large.nbytes / 2
    mx.eval(y)
    assert mx.get_active_memory() - before > large.nbytes / 2


@pytest.mark.full
def test_memory_is_linear_in_the_length():
    T = 16384
    q, mask = mx.random.normal((1, T, 1, 8)), mx.arange(T)[None] % 3 > 0
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(mx.grad(lambda k: mk.attention(q, k, q, causal=True, mask=mask).sum())(q))
    assert mx.get_peak_memory() - before < T * T / 8


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (np.ones((2, 21), bool), ValueError, "mask has shape (2, 21); expected [B=2, Tk=70]"),
        (np.ones((2, 70), np.int32), TypeError, "mask has dtype int32; expected bool"),
        ("causal", TypeError, "mask is a str"),
        (mx.ones((2, 70), mx.bool_), TypeError, "q is from NumPy and mask is from MLX"),
    ],
    ids=["shape", "dtype", "string", "library"],
)
def test_mistakes(calls, mask, error, message):
    with pytest.raises(error, match=re.escape(f"[attention] {message}")):
        mk.attention(**make(), mask=mask)
    assert not calls
