"""The gated delta rule in float64, one token and one head at a time. It shares no product code."""

import itertools

import numpy as np

from tests.support.oracle import sequences


class _Token:
    def __init__(self, q, k, v, gamma, beta, b, t, h, log_decay=False, scale=1.0, qk_l2norm=False):
        pair = [x[b, t, h // (v.shape[2] // k.shape[2])].astype(float) for x in (q, k)]
        self.norms = [np.sqrt(x @ x + 1e-6) if qk_l2norm else None for x in pair]
        self.query, self.key = (x / (norm or 1) for x, norm in zip(pair, self.norms, strict=True))
        gate = np.asarray(gamma[b, t, h]).astype(float)
        self.decay = np.exp(gate) if log_decay else gate
        self.value, self.rate = v[b, t, h].astype(float), float(beta[b, t, h])

    def step(self, S):
        S = S * self.decay
        return S + np.outer(self.rate * (self.value - S @ self.key), self.key)


def gated_delta(q, k, v, gamma, beta, initial_state=None, mask=None, cu_seqlens=None, **options):
    spans, y = sequences(*k.shape[:2], mask, cu_seqlens), np.zeros(v.shape)
    shape = (len(spans), *v.shape[2:], k.shape[3])
    state = np.zeros(shape) if initial_state is None else initial_state.astype(float)
    for n, b, span in spans:
        for t, h in itertools.product(span, range(v.shape[2])):
            token = _Token(q, k, v, gamma, beta, b, t, h, **options)
            state[n, h] = token.step(state[n, h])
            y[b, t, h] = options.get("scale", 1.0) * state[n, h] @ token.query
    return y, state


def gated_delta_gradients(
    cotangents, q, k, v, gamma, beta, initial_state=None, mask=None, cu_seqlens=None, **options
):
    """By the chain rule, with every state kept. A test checks it by finite differences."""
    given = {"q": q, "k": k, "v": v, "gamma": gamma, "beta": beta}
    gradients = {name: np.zeros(x.shape) for name, x in given.items()}
    gradients["initial_state"] = cotangents[1].astype(float)
    scale, group = options.get("scale", 1.0), v.shape[2] // k.shape[2]
    for n, b, span in sequences(*k.shape[:2], mask, cu_seqlens):
        for h in range(v.shape[2]):
            H = gradients["initial_state"][n, h]
            S = np.zeros_like(H) if initial_state is None else initial_state[n, h].astype(float)
            history = []
            for t in span:
                token = _Token(q, k, v, gamma, beta, b, t, h, **options)
                history.append((t, token, S))
                S = token.step(S)
            for t, token, before in reversed(history):
                dy, decayed = scale * cotangents[0][b, t, h].astype(float), before * token.decay
                error = token.value - decayed @ token.key
                H += np.outer(dy, token.query)
                d_error = token.rate * (H @ token.key)
                d_query = token.step(before).T @ dy
                d_key = token.rate * H.T @ error - decayed.T @ d_error
                gradients["q"][b, t, h // group] += _through_norm(
                    d_query, token.query, token.norms[0]
                )
                gradients["k"][b, t, h // group] += _through_norm(d_key, token.key, token.norms[1])
                gradients["v"][b, t, h] = d_error
                gradients["beta"][b, t, h] = error @ H @ token.key
                H -= np.outer(d_error, token.key)
                d_decay = (H * before).sum(axis=0 if gamma.ndim == 4 else None)
                gradients["gamma"][b, t, h] = d_decay * (
                    token.decay if options.get("log_decay") else 1
                )
                H *= token.decay
    return gradients


def _through_norm(gradient, unit, norm):
    return gradient if norm is None else (gradient - unit * (unit @ gradient)) / norm
