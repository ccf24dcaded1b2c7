"""Stand-ins for the layers that look up a token's row."""

import importlib
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.dense.products import quantized
from mlxkernels.lm.dense.standing_in import first, natively, stand_in
from mlxkernels.lm.patching import digests
from mlxkernels.lm.patching.patch_targets import Finder, Site
from mlxkernels.ops.rowwise.embedding import OP, Inputs

_MOST_TOKEN = 2**31 - 1


def _rows(self: Any, x: Array) -> Any:
    """Under a transformation MLX's own lookup stays, since ours has no derivative."""
    mx = namespace("mlx")
    if type(x) is not mx.array or not x.size or mlx_probe().may_be_tracing():
        return None
    if x.dtype not in (mx.int32, mx.uint32) and mx.issubdtype(x.dtype, mx.integer):
        x = mx.clip(x.astype(mx.int64), -_MOST_TOKEN, _MOST_TOKEN).astype(mx.int32)
    layout = quantized(self.mode, self.bits, self.group_size).layout if "scales" in self else None
    tables = self["weight"], self.get("scales"), self.get("biases")
    if x.ndim == 2:
        return first(natively(OP, Inputs(x, *tables), layout))
    return first(natively(OP, Inputs(x.reshape(1, -1), *tables), layout), (*x.shape, -1))


def _find() -> Site:
    nn, changes = importlib.import_module("mlx.nn"), []
    for layer, digest in (nn.Embedding, "6ae761ed"), (nn.QuantizedEmbedding, "34780393"):
        digests.require_source(layer, "__call__", digest)
        changes.append((layer, "__call__", stand_in(layer.__call__, _rows)))
    return Site("on a CPU, embeddings are looked up by a C++ kernel", changes)


FINDER = Finder("mlx.nn", _find)
