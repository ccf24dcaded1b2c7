"""Attention with the whole score matrix: in float64 as the truth, or narrower as the yardstick."""

import itertools

import mlx.core as mx
import numpy as np

from tests.support.oracle import relative_rms


def seen(Tq, Tk, causal=False, window=None, cu_seqlens_q=None, cu_seqlens_k=None):
    left, right = (Tq + Tk if side in (None, -1) else side for side in window or (None, None))
    offsets = ([0, Tq], [0, Tk]) if cu_seqlens_q is None else (cu_seqlens_q, cu_seqlens_k)
    mask = np.zeros((Tq, Tk), bool)
    for (q0, q1), (k0, k1) in zip(*map(itertools.pairwise, offsets), strict=True):
        for i, j in itertools.product(range(q0, q1), range(k0, k1)):
            mask[i, j] = -left <= (j - k1) - (i - q1) <= (0 if causal else right)
    return mask


def attention(
    q, k, v, scale=None, softcap=None, num_splits=None, dtype=np.float64, xp=np, bias=0, **masking
):
    """y, the log-sum-exp, and their pull-back. Every intermediate is rounded to `dtype`."""
    wide = np.float64 if dtype == np.float64 else np.float32

    def run(function, *arrays):
        return np.array(function(*map(xp.array, arrays)))

    def r(x):
        return x.astype(dtype).astype(wide)

    G, scale = q.shape[2] // k.shape[2], float(q.shape[3] ** -0.5 if scale is None else scale)
    q, k, v = (x.astype(wide).swapaxes(1, 2) for x in (q, np.repeat(k, G, 2), np.repeat(v, G, 2)))
    scores, slope = r(r(run(xp.matmul, q, k.swapaxes(2, 3))) * scale), scale
    if softcap:
        scores = r(softcap * np.tanh(scores / softcap))
        slope = scale * (1 - (scores / softcap) ** 2)
    scores = np.where(seen(q.shape[2], k.shape[2], **masking), scores + bias, -np.inf)
    top = scores.max(axis=3, keepdims=True, initial=-1e30)
    total = run(lambda x: xp.exp(x).sum(axis=3, keepdims=True), scores - top)
    weights = r(run(xp.exp, scores - top) / np.maximum(total, 1e-30))
    with np.errstate(divide="ignore"):
        lse = (top + np.log(total))[..., 0]

    def pull_back(dy, d_lse):
        dy = dy.astype(wide).swapaxes(1, 2)
        d_weights = r(run(xp.matmul, dy, v.swapaxes(2, 3)))
        d_raw = r(
            weights
            * (d_weights - (weights * d_weights).sum(3, keepdims=True) + d_lse[..., None])
            * slope
        )
        dk, dv = (
            run(xp.matmul, x.swapaxes(2, 3), y).swapaxes(1, 2)
            for x, y in ((d_raw, q), (weights, dy))
        )
        dk, dv = (x.reshape(*x.shape[:2], -1, G, x.shape[3]).sum(axis=3) for x in (dk, dv))
        return {"q": r(run(xp.matmul, d_raw, k)).swapaxes(1, 2), "k": r(dk), "v": r(dv)}

    return r(run(xp.matmul, weights, v)).swapaxes(1, 2), lse, pull_back


@np.errstate(all="ignore")
def query_by_query(q, k, v, visible, dy=None, d_lse=None, softcap=None):
    """y, the log-sum-exp and the gradients in float64, for inputs that need not be finite.

    `visible` is [B, Tq, Tk]. What it hides from a query takes no part in that query's arithmetic.
    """
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    (B, Tq, H, D), G = q.shape, q.shape[2] // k.shape[2]
    found = {"y": np.zeros((B, Tq, H, v.shape[3])), "lse": np.full((B, H, Tq), -np.inf)}
    gradients = {"q": np.zeros(q.shape), "k": np.zeros(k.shape), "v": np.zeros(v.shape)}
    for (b, i), h in itertools.product(np.argwhere(visible.any(axis=2)), range(H)):
        at = b, visible[b, i], h // G
        scores, slope = (k[at] * q[b, i, h]).sum(axis=1) * D**-0.5, D**-0.5
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
            slope = slope * (1 - (scores / softcap) ** 2)
        weights = np.exp(scores - scores.max())
        found["lse"][b, h, i] = scores.max() + np.log(weights.sum())
        weights = weights / weights.sum()
        found["y"][b, i, h] = (weights[:, None] * v[at]).sum(axis=0)
        if dy is None:
            continue
        d_weights = (v[at] * dy[b, i, h].astype(np.float64)).sum(axis=1)
        d_raw = weights * (d_weights - (weights * d_weights).sum() + d_lse[b, h, i]) * slope
        gradients["q"][b, i, h] = (d_raw[:, None] * k[at]).sum(axis=0)
        gradients["k"][at] += d_raw[:, None] * q[b, i, h]
        gradients["v"][at] += weights[:, None] * dy[b, i, h].astype(np.float64)
    return found if dy is None else found | gradients


def assert_finite_alike(got, exact, tolerance=1e-5, name=""):
    """The same entries are finite, and those agree."""
    got, finite = np.asarray(got).astype(np.float64), np.isfinite(exact)
    np.testing.assert_array_equal(np.isfinite(got), finite, name)
    assert relative_rms(got[finite], exact[finite]) < tolerance, name


def assert_lse_alike(got, exact):
    """Here -inf, for a query without keys, and NaN must not stand for each other."""
    np.testing.assert_allclose(got, exact, rtol=1e-4, atol=1e-4, equal_nan=True)


def plain(target, **case):
    """In the precision of q, with the products, sums and exponentials of the target's library."""
    return attention(**case, dtype=case["q"].dtype, xp=np if target.backend == "jax" else mx)


def assert_as_good(got, exact, plain, factor=2):
    """At most `factor` times the error of plain attention in the same precision."""
    error, yardstick = relative_rms(got, exact), relative_rms(plain, exact)
    is_float32 = got.dtype == np.float32
    assert error <= factor * yardstick, f"{error:.2e} against plain attention's {yardstick:.2e}"
    # Without a limit of its own, a faulty yardstick would let any result pass.
    assert error < (1e-5 if is_float32 else 0.05), f"{error:.2e} against float64"


def assert_lse(got, exact):
    np.testing.assert_allclose(got, exact, rtol=1e-5, atol=1e-5)
