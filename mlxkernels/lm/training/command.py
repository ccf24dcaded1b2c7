"""What `mlxkernels lm lora` changes in mlx-lm's command, besides the patch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm import patch_targets
from mlxkernels.lm.training import batches, packed_model
from mlxkernels.lm.training.checkpoints import checkpointed
from mlxkernels.lm.training.data_files import load_local_dataset
from mlxkernels.lm.training.packing_trial import require_packable


@contextlib.contextmanager
def fine_tuning(pack: bool) -> Iterator[None]:
    lora, datasets = (patch_targets.module(name) for name in ("lora", "tuner.datasets"))
    try:
        changes = patch_targets.in_place(datasets, "load_local_dataset", load_local_dataset)
        changes += patch_targets.in_place(
            lora, "train_model", functools.partial(_train_model, pack)
        )
    except patch_targets.Changed as change:
        raise UnsupportedError(
            f"This mlx-lm's trainer is not one that we know: {change}."
        ) from None
    with patch_targets.applied(changes):
        yield


def _train_model(pack: bool, stock: Callable[..., Any], args: Any, model: Any, *rest: Any) -> Any:
    """The trial comes before mlx-lm writes anything into the adapter's folder."""
    if not pack and not getattr(args, "pack", False):  # a configuration file may ask for it too
        return stock(args, model, *rest)
    args.pack = True  # which mlx-lm records beside the adapter
    changes = patch_targets.in_place(patch_targets.module("lora"), "train", _train_packed)
    with packed_model.hooks(), patch_targets.applied(changes):
        require_packable(model, args.max_seq_length)
        return stock(args, model, *rest)


def _train_packed(stock: Callable[..., Any], model: Any, args: Any, **others: Any) -> Any:
    """It checkpoints by itself, since mlx-lm's way would lose the packing."""
    block = type(model.layers[0])
    changes = [(block, "__call__", checkpointed(block.__call__))] if args.grad_checkpoint else []
    others |= {"loss": packed_model.loss, "iterate_batches": batches.iterate_batches}
    with patch_targets.applied(changes):
        return stock(model=model, args=dataclasses.replace(args, grad_checkpoint=False), **others)
