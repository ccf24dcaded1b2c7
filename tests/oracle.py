"""Float64 definitions of the ops, one token and one head at a time. They share no product code."""

import numpy as np


def gated_delta(
    q, k, v, gamma, beta, initial_state=None, mask=None, log_decay=False, scale=1.0, qk_l2norm=False
):
    B, T, Hk, Dk = k.shape
    Hv, Dv = v.shape[2:]
    y = np.zeros((B, T, Hv, Dv))
    state = np.zeros((B, Hv, Dv, Dk)) if initial_state is None else initial_state.astype(float)
    for b, t, h in np.ndindex(B, T, Hv):
        if mask is not None and not mask[b, t]:
            continue
        query, key = (x[b, t, h // (Hv // Hk)].astype(float) for x in (q, k))
        if qk_l2norm:
            query, key = (x / np.sqrt(x @ x + 1e-6) for x in (query, key))
        gate = np.asarray(gamma[b, t, h]).astype(float)
        S = state[b, h]
        S *= np.exp(gate) if log_decay else gate
        S += np.outer(float(beta[b, t, h]) * (v[b, t, h].astype(float) - S @ key), key)
        y[b, t, h] = scale * S @ query
    return y, state


def relative_rms(got, expected):
    """NaN if either holds one, which fails every comparison."""
    got, expected = (np.asarray(x).astype(float) for x in (got, expected))
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / max(np.linalg.norm(expected), 1e-300)
