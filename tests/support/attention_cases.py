"""Inputs for `mk.attention`, and its comparison with the oracle."""

import numpy as np

import mlxkernels as mk
from tests.support import arrays
from tests.support.oracles import attention as oracle


def make(Tq=21, Tk=70, H=4, Hk=2, D=32, Dv=None, B=2, dtype="float32", **options):
    random, shapes = (
        np.random.default_rng(0),
        {"q": (Tq, H, D), "k": (Tk, Hk, D), "v": (Tk, Hk, Dv or D)},
    )
    return {
        n: random.standard_normal((B, *s)).astype(arrays.DTYPES[dtype]) for n, s in shapes.items()
    } | options


def packed(queries, keys, **options):
    offsets = {"cu_seqlens_q": np.int32(queries), "cu_seqlens_k": np.int32(keys)}
    return make(queries[-1], keys[-1], B=1, **options) | offsets


def check(target, case, gradients=False):
    exact, plain = oracle.attention(**case), oracle.plain(target, **case)
    if gradients:
        random = np.random.default_rng(1)
        weights = [
            random.standard_normal(x.shape).astype(t)
            for x, t in zip(exact, (case["q"].dtype, "f"), strict=False)
        ]
        (y, lse), got = target.gradients(mk.attention, weights, **case, return_lse=True)
        for name, want in exact[2](*weights).items():
            assert got[name].dtype == case[name].dtype
            # Weights are recomputed from the log-sum-exp. flash-attention's tests allow 3 too.
            oracle.assert_as_good(got[name], want, plain[2](*weights)[name], factor=3)
    else:
        y, lse = target.run(mk.attention, **case, return_lse=True)
    assert (y.dtype, lse.dtype) == (case["q"].dtype, np.float32)
    oracle.assert_as_good(y, exact[0], plain[0])
    oracle.assert_lse(lse, exact[1])
    return y


MASKS = [{}, {"causal": True}, {"window": (9, 4)}, {"causal": True, "window": (30, None)}]
