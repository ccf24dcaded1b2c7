"""Finds out, on the user's own model and before any training, whether it can be packed."""

from typing import Any

import numpy as np

from mlxkernels.algorithms.samples import relative_error
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm.training import head_loss, packed_model
from mlxkernels.lm.training.batches import Example, batch_of

_TOKENS = 8  # of the example that is watched
_WORDS = 100  # every vocabulary has so many
_LEAK = 1e-5
_APART, _APART_IN_16_BITS = 1e-3, 0.15  # rounding moves a deep model's outputs by up to a tenth


def require_packable(model: Any, length: int) -> None:
    """Puts one short example at the end of two rows, after two different ones. It needs `hooks`.

    Raises:
        UnsupportedError: The message says why the model cannot be packed.
    """
    try:
        _try_out(model, max(length, 2 * _TOKENS))
    except (UnsupportedError, TypeError, ValueError, AttributeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if not isinstance(error, UnsupportedError):
            cause = f"it attends in a way of its own ({cause})"
        message = f"This model cannot be packed: {cause}. Train it without --pack."
        raise UnsupportedError(message) from None


def _try_out(model: Any, length: int) -> None:
    mx, random = namespace("mlx"), np.random.default_rng(0)
    *others, watched = (
        Example(random.integers(_WORDS, size=size + 1).tolist(), 0)
        for size in (length - _TOKENS, length - _TOKENS, _TOKENS)
    )
    batch = batch_of([[other, watched] for other in others], length)
    with packed_model.reading(batch):
        packed = _outputs(model, batch.inputs)[:, -_TOKENS:]
    alone = _outputs(model, mx.array([watched.tokens[:-1]]))
    tolerance = _APART if alone.dtype == mx.float32 else _APART_IN_16_BITS
    first, second, by_itself = (
        np.array(x.astype(mx.float32)) for x in (packed[0], packed[1], alone[0])
    )
    if not relative_error(first, second) <= _LEAK:
        raise UnsupportedError("one of its layers carries an example over into the next")
    if not relative_error(first, by_itself) <= tolerance:
        raise UnsupportedError("its outputs depend on where in the row an example lies")


def _outputs(model: Any, inputs: Array) -> Array:
    """What its head is given, or else its logits."""
    product = head_loss.product_of(model, inputs)
    outputs: Array = model(inputs) if product is None else product.hidden
    return outputs
