"""Gradient checkpointing in which a block's second run repeats its first.

mlx-lm's own draws new dropout masks for that run, and so gives the gradients of another function.
"""

import contextlib
import contextvars
import importlib
from collections.abc import Callable
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching.patch_targets import Site
from mlxkernels.lm.training.head_loss import TRAINER


def checkpointed(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For a block's `__call__`. The second run comes after the loss function has returned, so it
    takes along that function's context, which holds any packing.
    """
    if hasattr(stock, "is_checkpointed"):
        return stock
    mx = namespace("mlx")

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        context, key = contextvars.copy_context(), mx.random.randint(0, 2**31 - 1, (2,), mx.uint32)

        def run(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            self.update(parameters)
            with _dropout_from(key):
                return context.copy().run(stock, self, *args, **kwargs)

        return mx.checkpoint(run)(self.trainable_parameters(), *args, **kwargs)

    vars(call).update(is_checkpointed=True)
    return call


def _dropout_from(key: Array) -> contextlib.AbstractContextManager[None]:
    random = namespace("mlx").random

    def bernoulli(stock: Callable[..., Array], *args: Any, **kwargs: Any) -> Any:
        nonlocal key
        key, own = random.split(key)
        return stock(*args, **{"key": own} | kwargs)

    return patch_targets.applied([patch_targets.around(random, "bernoulli", bernoulli)])


def grad_checkpoint(stock: Callable[[Any], None], layer: Any) -> None:
    block = type(layer)
    block.__call__ = checkpointed(block.__call__)


def find() -> Site:
    trainer = importlib.import_module(TRAINER)
    changes = digests.replacing(trainer, "grad_checkpoint", grad_checkpoint, "20e35540")
    return Site("a checkpointed block keeps its dropout masks", changes)
