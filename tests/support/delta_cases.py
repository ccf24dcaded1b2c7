"""Inputs for the gated delta rule. Decay is slow, so that the carried state matters."""

import numpy as np
import pytest

import mlxkernels as mk
from tests.support.arrays import DTYPES
from tests.support.oracles import gated_delta as oracle

OP = mk.gated_delta_update
SEQUENCES = ("q", "k", "v", "gamma", "beta", "mask")

both_decays = pytest.mark.parametrize("per_key", [False, True], ids=["scalar", "per-key"])


def make(T=20, B=1, Hk=1, Hv=2, Dk=32, Dv=16, dtype="float32", per_key=False, masked=False, seed=0):
    random = np.random.default_rng(seed)
    q, k = random.standard_normal((2, B, T, Hk, Dk))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    gates = (B, T, Hv, Dk) if per_key else (B, T, Hv)
    case = {
        "q": q.astype(DTYPES[dtype]),
        "k": k.astype(DTYPES[dtype]),
        "v": random.standard_normal((B, T, Hv, Dv)).astype(DTYPES[dtype]),
        "gamma": random.uniform(0.9, 1.0, gates).astype(np.float32),
        "beta": random.uniform(0.0, 2.0, (B, T, Hv)).astype(np.float32),
        "initial_state": random.standard_normal((B, Hv, Dv, Dk)).astype(np.float32),
    }
    if masked:
        case["mask"] = random.random((B, T)) < 0.7
    return case


def packed(offsets, **options):
    states = make(T=1, B=len(offsets) - 1, seed=1, **options)["initial_state"]
    return make(T=offsets[-1], **options) | {
        "initial_state": states,
        "cu_seqlens": np.int32(offsets),
    }


def in_logs(case):
    with np.errstate(divide="ignore"):
        return case | {"gamma": np.log(case["gamma"]), "log_decay": True}


def tokens(case, index, **changes):
    return {name: x[:, index] if name in SEQUENCES else x for name, x in case.items()} | changes


def row(case, b):
    return {name: x[b : b + 1] if isinstance(x, np.ndarray) else x for name, x in case.items()}


def check(target, case, hard=False):
    """Runs the case, compares it with the oracle, and returns the results."""
    y, state = target.run(OP, **case)
    assert (y.dtype, state.dtype) == (case["v"].dtype, np.float32)
    target.assert_close((y, state), oracle.gated_delta(**case), hard)
    return y, state


def cotangents(case):
    v, random = case["v"], np.random.default_rng(9)
    rows = len(case["cu_seqlens"]) - 1 if "cu_seqlens" in case else len(v)
    d_state = random.standard_normal((rows, *v.shape[2:], case["k"].shape[3]), np.float32)
    return random.standard_normal(v.shape).astype(v.dtype), d_state


def check_gradients(target, case, weights=None):
    """Compares every gradient with the oracle's, and returns both sets."""
    weights = weights or cotangents(case)
    _, got = target.gradients(OP, weights, **case)
    expected = oracle.gated_delta_gradients(weights, **case)
    assert len(got) == 5 + (case["initial_state"] is not None)
    for name, gradient in got.items():
        assert gradient.dtype == case[name].dtype
        target.assert_gradient(gradient, expected[name], name)
    return got, expected
