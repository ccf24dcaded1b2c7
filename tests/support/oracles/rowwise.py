"""The row-wise ops in float64, written from their definitions."""

import numpy as np


def gated_norm(x, z, weight, options):
    if options.eps is not None:
        x = x / np.sqrt(np.square(x).sum(-1, keepdims=True) / x.shape[-1] + options.eps)
    gate = 1 if z is None else (z if options.silu_gate else 1) * (1 + np.tanh(z / 2)) / 2
    return x * gate * (1 if weight is None else weight)


def rope(x, offset, periods, options):
    y, half = x.copy(), options.dims // 2
    for b, t, i in np.ndindex(len(x), x.shape[2], half):
        period = periods[i] if options.base is None else options.base ** (i / half)
        angle = (np.broadcast_to(offset, len(x))[b] + t) * options.scale / period
        pair = [2 * i, 2 * i + 1] if options.traditional else [i, i + half]
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        y[b, :, t][:, pair] = x[b, :, t][:, pair] @ turn
    return y


def add_norm(x, residual, weight, options, dtype):
    total = (x + residual).astype(dtype).astype(np.float64)
    return total, gated_norm(total, None, weight, options)


def norm_rope(q, k, q_weight, k_weight, offset, periods, options):
    return [
        rope(gated_norm(x, None, weight, options).swapaxes(1, 2), offset, periods, options)
        for x, weight in [(q, q_weight), (k, k_weight)]
    ]


def logsumexp(x, targets, options):
    total = np.logaddexp.reduce(x, axis=2)
    return (
        total if targets is None else total - np.take_along_axis(x, targets[..., None], 2)[..., 0]
    )


def keep_top(x, top):
    kept = np.full(x.shape, -np.inf)
    for row in np.ndindex(x.shape[:2]):
        order = sorted(range(x.shape[2]), key=lambda i, row=row: -x[row][i])
        if top.number:
            stays = order[: top.number]
        else:
            shares = np.exp(x[row] - np.logaddexp.reduce(x[row]))
            stays = [i for i in order if shares[x[row] > x[row][i]].sum() < top.mass]
        kept[row][stays] = x[row][stays]
    return kept


def pick(x, uniform, temperature):
    if uniform is None:
        return x.argmax(axis=2)
    scaled = x / temperature
    shares = np.exp(scaled - np.logaddexp.reduce(scaled, axis=2, keepdims=True))
    return (shares.cumsum(axis=2) <= uniform[..., None]).sum(axis=2)
