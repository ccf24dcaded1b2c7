"""Float64 definitions of the Mamba ops, token by token. They share no product code.

Each returns y, the state, and a function from their cotangents to the gradients, by the chain rule
with every state kept. A complex gradient is d/d(real) + i d/d(imaginary).
"""

import numpy as np

from tests.support.oracle import sequences


def _wide(x):
    return None if x is None else x.astype(complex if np.iscomplexobj(x) else float)


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _silu(x):
    """Its value and its slope."""
    return x * _sigmoid(x), _sigmoid(x) * (1 + x * _sigmoid(-x))


def selective_scan(x, dt, A, B, C, initial_state=None, mask=None, cu_seqlens=None, **options):
    given = {"x": x, "dt": dt, "A": A, "B": B, "C": C}
    given |= {name: options.get(name) for name in ("D", "z", "dt_bias")}
    given = {name: _wide(value) for name, value in given.items() if value is not None}
    x, dt, A, B, C = (given[name] for name in ("x", "dt", "A", "B", "C"))
    skip, bias, z = given.get("D", 0.0), given.get("dt_bias", 0.0), given.get("z")
    low, high = options.get("dt_limit", (-np.inf, np.inf))
    (channels, N), twice = A.shape, 2 if np.iscomplexobj(A) else 1

    def by_channel(P, b, t):
        return (
            P if P.ndim == 2 else np.repeat(P[b, t].reshape(-1, N), channels * N // P[b, t].size, 0)
        )

    spans, y, history = sequences(*x.shape[:2], mask, cu_seqlens), np.zeros(x.shape), []
    state = np.zeros((len(spans), channels, N), A.dtype)
    state += 0 if initial_state is None else _wide(initial_state)
    for n, b, span in spans:
        for t in span:
            raw, before = dt[b, t] + bias, state[n].copy()
            soft, slope = raw, 1.0
            if options.get("dt_softplus"):
                soft, slope = np.logaddexp(0, raw), _sigmoid(raw)
            step, slope = np.clip(soft, low, high), slope * (low <= soft) * (soft <= high)
            decay = np.exp(step[:, None] * A)
            state[n] = decay * before + (step * x[b, t])[:, None] * by_channel(B, b, t)
            bare = twice * (by_channel(C, b, t) * state[n]).sum(axis=1).real + skip * x[b, t]
            gate, gate_slope = (1.0, 0.0) if z is None else _silu(z[b, t])
            y[b, t] = bare * gate
            history.append(
                (n, b, t, step, slope, decay, before, state[n].copy(), gate, bare * gate_slope)
            )

    def pull_back(dy, d_state):
        d = {name: np.zeros(value.shape, value.dtype) for name, value in given.items()}
        H = d["initial_state"] = _wide(d_state)

        def add(name, b, t, share):
            if name in d:
                share = share if np.iscomplexobj(d[name]) else share.real
                if d[name].ndim <= 2:
                    d[name] += share
                else:
                    total = d[name][b, t]
                    tail = share.shape[1:]
                    total += (
                        share.reshape(total.size // share[0].size, -1, *tail)
                        .sum(1)
                        .reshape(total.shape)
                    )

        for n, b, t, step, slope, decay, before, after, gate, by_gate in reversed(history):
            g = dy[b, t].astype(float) * gate
            H[n] += twice * g[:, None] * by_channel(C, b, t).conj()
            d_drive = (H[n] * by_channel(B, b, t).conj()).sum(axis=1).real
            d_exponent = H[n] * (decay * before).conj()
            d_raw = ((d_exponent * A.conj()).sum(axis=1).real + d_drive * x[b, t]) * slope
            shares = {
                "x": d_drive * step + g * skip,
                "dt": d_raw,
                "A": d_exponent * step[:, None],
                "B": H[n] * (step * x[b, t])[:, None],
                "C": twice * g[:, None] * after.conj(),
                "D": g * x[b, t],
                "z": dy[b, t].astype(float) * by_gate,
                "dt_bias": d_raw,
            }
            for name, share in shares.items():
                add(name, b, t, share)
            H[n] *= decay.conj()
        return d

    return y, state, pull_back


def ssd(x, B, C, **others):
    """A selective scan over H * P channels, in which a head's channels share dt and A."""
    (rows, T, H, P), N = x.shape, B.shape[3]
    others = {"dt_limit": (0.0, np.inf)} | {k: v for k, v in others.items() if v is not None}
    given = others | {"x": x}
    shapes = {"dt": (rows, T, H * P), "A": (H * P, N), "D": (H * P,), "dt_bias": (H * P,)}
    shapes |= dict.fromkeys("xz", shapes["dt"])
    shapes = {name: shape for name, shape in shapes.items() if name in given}
    copies = {
        name: max(np.prod(shape) // max(given[name].size, 1), 1) for name, shape in shapes.items()
    }
    flat = {name: np.repeat(given[name], copies[name]).reshape(shapes[name]) for name in shapes}
    if "initial_state" in given:
        flat["initial_state"] = given["initial_state"].reshape(-1, H * P, N)
    y, state, flat_pull_back = selective_scan(**given | flat, B=B, C=C)

    def pull_back(dy, d_state):
        d = flat_pull_back(dy.reshape(y.shape), d_state.reshape(state.shape))
        d |= {name: d[name].reshape(*given[name].shape, copies[name]).sum(-1) for name in shapes}
        return d | {"initial_state": d["initial_state"].reshape(d_state.shape)}

    return y.reshape(x.shape), state.reshape(-1, H, P, N), pull_back


def causal_conv1d(x, weight, initial_state=None, mask=None, cu_seqlens=None, **options):
    x, taps, bias = _wide(x), _wide(weight).T, options.get("bias")
    K, spans = len(taps), sequences(*x.shape[:2], mask, cu_seqlens)
    first = np.zeros((len(spans), K - 1, x.shape[2])) if initial_state is None else initial_state
    y, slopes, state = np.zeros(x.shape), np.ones(x.shape), np.zeros(first.shape)
    inputs = [np.concatenate([_wide(first[n]), x[b, span]]) for n, b, span in spans]
    for n, b, span in spans:
        for i, t in enumerate(span):
            y[b, t] = (inputs[n][i : i + K] * taps).sum(axis=0) + (
                0 if bias is None else _wide(bias)
            )
            if options.get("activation"):
                y[b, t], slopes[b, t] = _silu(y[b, t])
        state[n] = inputs[n][len(span) :]

    def pull_back(dy, d_state):
        d = {
            "x": np.zeros(x.shape),
            "weight": np.zeros(weight.shape),
            "bias": np.zeros(len(weight)),
        }
        d["initial_state"] = np.zeros(state.shape)
        for n, b, span in spans:
            d_inputs = np.zeros(inputs[n].shape)
            d_inputs[len(span) :] = d_state[n]
            for i, t in enumerate(span):
                g = dy[b, t].astype(float) * slopes[b, t]
                d_inputs[i : i + K] += g * taps
                d["weight"] += (g * inputs[n][i : i + K]).T
                d["bias"] += g
            d["initial_state"][n], d["x"][b, span] = d_inputs[: K - 1], d_inputs[K - 1 :]
        return d

    return y, state, pull_back
