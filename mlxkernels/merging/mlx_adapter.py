"""Reads an adapter that mlx-lm trained."""

import re
from typing import Any

import numpy as np

from mlxkernels.core.errors import MergeError
from mlxkernels.merging.names import is_embedding
from mlxkernels.merging.reading import MATHEMATICAL, Parts, grouped, misfit, number, require_parts
from mlxkernels.merging.updates import Adapter, Factors, LowRank, Training, Whole

_KNOWN = {"rank", "scale", "dropout", "keys", "alpha"}  # mlx-lm ignores alpha
_PART = re.compile(r"(.+)\.(lora_a|lora_b|m)")


def read(config: dict[str, Any], stored: Parts) -> Adapter:
    kind, options = config.get("fine_tune_type", "lora"), config.get("lora_parameters")
    if kind == "full":
        return Adapter(True, [Whole(name, x) for name, x in stored.items()], lambda _: [])
    if kind not in ("lora", "dora") or not isinstance(options, dict):
        raise MergeError(
            f"the adapter's fine_tune_type is {kind!r}; "
            "expected lora or dora with lora_parameters, or full."
        )
    for name in options.keys() - _KNOWN:
        if options[name] and MATHEMATICAL.search(name):
            raise MergeError(
                f"the adapter's option {name} is unknown, and may change the mathematics. "
                "If it does not, remove it from adapter_config.json."
            )
    modules, others = grouped(stored, _PART)
    for name in others:
        raise MergeError(f"the adapter's {name} is no part of a {kind} layer. Use mlx_lm.fuse.")
    scale = number("scale", options.get("scale"))
    updates = [_layer(module, parts, kind == "dora", scale) for module, parts in modules.items()]
    return Adapter(True, [], lambda _: updates, training=Training(list(modules)))


def _layer(module: str, parts: Parts, is_dora: bool, scale: float) -> LowRank:
    names = ["lora_a", "lora_b", "m"] if is_dora else ["lora_a", "lora_b"]
    a, b, *norms = require_parts(module, parts, *names)

    def arranged(a: Any, b: Any) -> tuple[Any, Any]:
        if a.ndim == 3:
            return a, b
        return (b[None], a[None]) if is_embedding(module) else (a.T[None], b.T[None])

    if {len(a.shape), len(b.shape)} not in ({2}, {3}):
        raise misfit(module, parts, "any")
    outlines = (np.broadcast_to(False, x.shape) for x in (a, b))  # they take no memory
    (E, r, columns), (experts, rows, rank) = (x.shape for x in arranged(*outlines))
    if (E, r) != (experts, rank) or any(x.shape != (rows,) for x in norms):
        raise misfit(module, parts, r)

    def load() -> Factors:
        return Factors(*arranged(a.read(), b.read()), *(x.read() for x in norms))

    return LowRank(f"{module}.weight", (E, rows, columns), load, scale)
