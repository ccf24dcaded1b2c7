"""A router and the chosen experts in float64, one token and one expert at a time."""

import numpy as np

from tests.support import arrays
from tests.support.oracles.linear import linear


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def _best(keys, count, last_wins):
    return sorted(range(len(keys)), key=lambda i: (-keys[i], -i if last_wins else i))[:count]


def _route(logits, bias, options):
    score = {"softmax": _softmax, "sigmoid": _sigmoid, "logits": lambda x: x}[options.scoring]
    scores = score(logits).astype(arrays.DTYPES[options.dtype]).astype(np.float64)
    groups = (scores + bias).reshape(options.groups, -1)
    kept = _best([sum(sorted(group)[-2:]) for group in groups], options.kept_groups, True)
    keys = [key if g in kept else 0.0 for g, group in enumerate(groups) for key in group]
    indices = _best(keys, options.top_k, options.last_wins)
    weights = _softmax(scores[indices]) if options.scoring == "logits" else scores[indices]
    return indices, options.scale * weights / (weights.sum() if options.normalises else 1)


def router(x, bias, options):
    rows, bias = x.astype(np.float64).reshape(-1, x.shape[2]), 0 if bias is None else bias
    found = zip(*(_route(row, bias, options) for row in rows), strict=True)
    return [np.array(part).reshape(*x.shape[:2], -1) for part in found]


def _expert(x, product, options):
    up = product("up", x)
    if options.function == "relu2":
        return product("down", np.maximum(up, 0) ** 2)
    gate = product("gate", x)
    if options.function == "swiglu":
        return product("down", gate * _sigmoid(gate) * up)
    gate, up = np.minimum(gate, options.limit), np.clip(up, -options.limit, options.limit)
    return product("down", gate * _sigmoid(options.slope * gate) * (up + 1))


def experts(given, options):
    layout = dict(zip(("mode", "bits", "group_size"), options.layout, strict=True))

    def output(prefix, index):
        def product(name, x):
            names = [f"{prefix}{name}_{part}" for part in ("codes", "scales", "biases", "bias")]
            parts = [None if given.get(name) is None else given[name][index] for name in names]
            return linear(x, *parts, **layout)

        return _expert(given["x"], product, options)

    y, weights = 0.0, given["weights"].astype(np.float64)
    for index in range(len(given["up_codes"])):
        y += output("", index) * (weights * (given["indices"] == index)).sum(axis=2)[..., None]
    if given.get("shared_up_codes") is not None:
        logit = given.get("shared_logit")
        y += output("shared_", ...) * (1 if logit is None else _sigmoid(logit.astype(np.float64)))
    return y
