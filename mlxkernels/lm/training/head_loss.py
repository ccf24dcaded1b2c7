"""The trainer's loss, without the logits wherever a model's head is a plain product."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.dense.products import would_train_codes
from mlxkernels.lm.patching import digests
from mlxkernels.lm.patching.patch_targets import Site
from mlxkernels.lm.training import batches
from mlxkernels.ops.linear_cross_entropy.api import linear_cross_entropy

TRAINER = "mlx_lm.tuner.trainer"


class Product:
    """What a head gives in place of its logits. It has no operators, so any use of it fails."""

    def __init__(self, head: Any, hidden: Array) -> None:
        self.head, self.hidden = head, hidden

    def losses(self, targets: Array) -> Array:
        head = self.head
        arrays = self.hidden, head["weight"], targets, head.get("scales"), head.get("biases")
        names = ("group_size", "bits", "mode") if "scales" in head else ()
        losses: Array = linear_cross_entropy(*arrays, **{x: getattr(head, x) for x in names})
        return losses


class _Head(NamedTuple):
    layer: Any
    method: str  # that gives the logits


def product_of(model: Any, inputs: Array) -> Product | None:
    """Runs the model up to its head. None if it does anything to the logits, such as capping them.

    The model is not looked up in a table. Its head hands back a `Product`, and if that comes out
    of the model untouched, the head is all there is.
    """
    if not (heads := _plain_heads(model)):
        return None
    try:
        with _deferring(heads):
            output = model(inputs)
    except (TypeError, ValueError, AttributeError):
        return None  # if the model itself is at fault, it raises this again in the caller's run
    return output if isinstance(output, Product) else None


def token_losses(model: Any, inputs: Array, targets: Array) -> Array:
    """In float32. A negative target has no loss."""
    if (product := product_of(model, inputs)) is not None:
        return product.losses(targets)
    mx, losses = namespace("mlx"), importlib.import_module("mlx.nn.losses")
    found = losses.cross_entropy(model(inputs), mx.maximum(targets, 0))
    counted: Array = mx.where(targets >= 0, found.astype(mx.float32), 0.0)
    return counted


def _plain_heads(model: Any) -> list[_Head]:
    """The layers that may be its head: the widest of those that lie in no list of blocks."""
    nn = importlib.import_module("mlx.nn")
    if not isinstance(model, nn.Module):
        return []
    methods = dict.fromkeys([nn.Linear, nn.QuantizedLinear], "__call__")
    methods |= dict.fromkeys([nn.Embedding, nn.QuantizedEmbedding], "as_linear")
    found = [
        _Head(layer, methods[type(layer)])
        for path, layer in model.named_modules()
        if type(layer) in methods and not any(map(str.isdecimal, path.split(".")))
    ]
    words = max((len(head.layer["weight"]) for head in found), default=0)
    return [head for head in found if len(head.layer["weight"]) == words and _is_plain(head.layer)]


def _is_plain(layer: Any) -> bool:
    extras = layer.keys() - {"weight", "scales", "biases"}
    return not extras and not ("scales" in layer and would_train_codes(layer))


@contextlib.contextmanager
def _deferring(heads: list[_Head]) -> Iterator[None]:
    classes: list[Any] = [type(head.layer) for head in heads]
    try:
        for head, stock in zip(heads, classes, strict=True):
            object.__setattr__(head.layer, "__class__", _deferring_class(stock, head.method))
        yield
    finally:
        for head, stock in zip(heads, classes, strict=True):
            object.__setattr__(head.layer, "__class__", stock)


@functools.cache
def _deferring_class(stock: type, method: str) -> type:
    return type(stock.__name__, (stock,), {method: lambda self, x: Product(self, x)})


def mean_loss(model: Any, inputs: Array, targets: Array) -> tuple[Array, Array]:
    """The mean over the targets that are not negative, and their number. Without any it is 0."""
    count = (targets >= 0).sum()
    return token_losses(model, inputs, targets).sum() / namespace("mlx").maximum(count, 1), count


def _default_loss(stock: object, model: Any, batch: Array, lengths: Array) -> tuple[Array, Array]:
    """A row of `lengths` holds the first target's position and the example's length.

    mlx-lm's own also takes the first token of padding as a target.
    """
    mx = namespace("mlx")
    positions = mx.arange(1, batch.shape[1])
    is_target = (lengths[:, :1] <= positions) & (positions < lengths[:, 1:])
    targets = mx.where(is_target, batch[:, 1:].astype(mx.int32), batches.IGNORED)
    return mean_loss(model, batch[:, :-1], targets)


def _iterate_batches(stock: object, *args: Any, **kwargs: Any) -> Iterator[tuple[Array, Array]]:
    return batches.padded_batches(*args, **kwargs)


def find() -> Site:
    trainer = importlib.import_module(TRAINER)
    changes = digests.replacing(trainer, "default_loss", _default_loss, "844646f7")
    changes += digests.replacing(trainer, "iterate_batches", _iterate_batches, "f9068e85")
    return Site("the trainer's loss runs on mlxkernels.linear_cross_entropy", changes)
