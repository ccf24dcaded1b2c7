"""What `mlxkernels lm lora` changes in mlx-lm's command, besides the patch."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm import patch_targets
from mlxkernels.lm.training import batches, data_files, packed_model
from mlxkernels.lm.training.packing_trial import require_packable


@contextlib.contextmanager
def fine_tuning(pack: bool) -> Iterator[None]:
    lora, datasets = (patch_targets.module(name) for name in ("lora", "tuner.datasets"))
    try:
        changes = patch_targets.in_place(
            datasets, "load_local_dataset", data_files.load_local_dataset
        )
        if pack:
            changes += patch_targets.in_place(lora, "train_model", _train_model)
            changes += patch_targets.in_place(lora, "train", _train)
    except patch_targets.Changed as change:
        raise UnsupportedError(
            f"This mlx-lm's trainer is not one that we know: {change}."
        ) from None
    with patch_targets.applied(changes):
        yield


def _train_model(stock: Callable[..., Any], args: Any, model: Any, *rest: Any) -> Any:
    """The trial comes before mlx-lm writes anything into the adapter's folder."""
    with packed_model.hooks():
        require_packable(model, args.max_seq_length)
        return stock(args, model, *rest)


def _train(stock: Callable[..., Any], model: Any, args: Any, **others: Any) -> Any:
    with contextlib.ExitStack() as stack:
        if args.grad_checkpoint:
            stack.enter_context(packed_model.checkpointing(type(model.layers[0])))
        args = dataclasses.replace(args, grad_checkpoint=False)
        others |= {"loss": packed_model.loss, "iterate_batches": batches.iterate_batches}
        return stock(model=model, args=args, **others)
