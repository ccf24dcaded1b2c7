"""Finds out, on the user's own model and before any training, whether it can be packed."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from mlxkernels.core import hardware, progress
from mlxkernels.core.arrays import Array, HostArray, namespace
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm.patching import patch_targets
from mlxkernels.lm.patching.patch_targets import Change
from mlxkernels.lm.training import head_loss, packed_model
from mlxkernels.lm.training.batches import batch_of
from mlxkernels.lm.training.examples import Example
from mlxkernels.ops.common.samples import relative_error

_TOKENS = 8  # of the example that is watched
_SHORT_ROW = 48
_WORDS = 100  # every vocabulary has so many
_LEAK = 1e-5
# How far an example's outputs may lie from those that it has alone. A GPU may round the operands of
# a float32 product to 11 bits, and a model that returns to 16 bits moves by up to a tenth.
_APART, _APART_ON_A_GPU, _APART_IN_16_BITS = 2e-4, 1e-2, 0.15


def require_packable(model: Any, length: int) -> None:
    """Puts one short example at the end of two short rows and of a full one. It needs `hooks`.

    Raises:
        UnsupportedError: The message says why the model cannot be packed.
    """
    try:
        with patch_targets.applied(_in_float32()), progress.shown("trying the model on a full row"):
            _try_out(model, max(length, 2 * _TOKENS))
    except (UnsupportedError, TypeError, ValueError, AttributeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if not isinstance(error, UnsupportedError):
            cause = f"it attends in a way of its own ({cause})"
        message = f"This model cannot be packed: {cause}. Train it without --pack."
        raise UnsupportedError(message) from None


def _in_float32() -> list[Change]:
    """Widens what the embeddings give, and so all that follows. Rounding would hide a fault."""
    nn = importlib.import_module("mlx.nn")

    def widened(stock: Callable[..., Array]) -> Callable[..., Array]:
        return lambda self, tokens: stock(self, tokens).astype(namespace("mlx").float32)

    return [(x, "__call__", widened(x.__call__)) for x in (nn.Embedding, nn.QuantizedEmbedding)]


def _try_out(model: Any, length: int) -> None:
    mx, random = namespace("mlx"), np.random.default_rng(0)

    def example(size: int) -> Example:
        return Example(random.integers(_WORDS, size=size + 1).tolist(), 0)

    def at_the_end(rows: int, length: int) -> HostArray:
        batch = batch_of([[example(length - _TOKENS), watched] for _ in range(rows)], length)
        with packed_model.reading(batch):
            return np.array(_outputs(model, batch.inputs)[:, -_TOKENS:].astype(mx.float32))

    watched = example(_TOKENS)
    first, second = at_the_end(2, min(length, _SHORT_ROW))
    if not relative_error(first, second) <= _LEAK:
        raise UnsupportedError("one of its layers carries an example over into the next")
    alone = _outputs(model, mx.array([watched.tokens[:-1]]))
    tolerance = _APART if hardware.mlx_platform() == "cpu" else _APART_ON_A_GPU
    tolerance = tolerance if alone.dtype == mx.float32 else _APART_IN_16_BITS
    if not relative_error(at_the_end(1, length), np.array(alone.astype(mx.float32))) <= tolerance:
        raise UnsupportedError(
            "its outputs depend on an example's place in its row, or on the row's length"
        )


def _outputs(model: Any, inputs: Array) -> Array:
    """What its head is given, or else its logits."""
    product = head_loss.product_of(model, inputs)
    outputs: Array = model(inputs) if product is None else product.hidden
    return outputs
