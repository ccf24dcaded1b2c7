"""Inputs for the gated delta rule. Decay is slow, so that the carried state matters."""

import numpy as np

import mlxkernels as mk
from tests import oracle
from tests.arrays import DTYPES

OP = mk.gated_delta_update
SEQUENCES = ("q", "k", "v", "gamma", "beta", "mask")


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
