"""What `mlxkernels lm lora` changes in mlx-lm's command, besides the patch."""

import contextlib
import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlxkernels.core.arrays import namespace
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm.patching import patch_targets
from mlxkernels.lm.training import batches, loop, packed_model
from mlxkernels.lm.training.data_files import BadData, load_local_dataset
from mlxkernels.lm.training.packing_trial import require_packable

_log = logging.getLogger("mlxkernels")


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
    with patch_targets.applied(changes), loop.without_compiling():
        yield


def _train_model(pack: bool, stock: Callable[..., Any], args: Any, model: Any, *rest: Any) -> Any:
    """The trial comes before mlx-lm writes anything into the adapter's folder."""
    lora = patch_targets.module("lora")
    if args.lr_schedule and lora.build_parser().parse_args().learning_rate is not None:
        _log.info("--learning-rate takes the place of the configuration file's lr_schedule.")
        args.lr_schedule = None
    if (earlier := args.resume_adapter_file) is not None and not Path(earlier).is_file():
        raise BadData(f"--resume-adapter-file is {earlier}, which is not a file.")
    # A configuration file may ask for packing too, and mlx-lm records it beside the adapter.
    args.pack = pack or getattr(args, "pack", False)
    with contextlib.ExitStack() as stack:
        if args.pack:
            stack.enter_context(packed_model.hooks())
            require_packable(model, args.max_seq_length)
        changes = [(lora, "train", functools.partial(_train, lora.train, args))]
        changes += [(lora, "save_config", functools.partial(_save_config, lora.save_config, model))]
        stack.enter_context(patch_targets.applied(changes))
        return stock(args, model, *rest)


def _save_config(stock: Callable[..., None], model: Any, config: dict[str, Any], to: Path) -> None:
    """This is the first thing that mlx-lm writes, once it has added the adapter to the model."""
    if (earlier := config["resume_adapter_file"]) is not None:
        _require_all_resumed(model, earlier)
    stock(config, to)


def _require_all_resumed(model: Any, file: str) -> None:
    """mlx-lm passes over the tensors that have no place in the model."""
    own = dict(importlib.import_module("mlx.utils").tree_flatten(model.parameters()))
    if lost := sorted(namespace("mlx").load(file).keys() - own.keys()):
        raise BadData(
            f"{len(lost)} tensors of {file}, such as {lost[0]}, have no place in this run. "
            "Give the --num-layers and --fine-tune-type with which that adapter was trained."
        )


def _train(train: Callable[..., None], flags: Any, args: Any, **others: Any) -> None:
    """mlx-lm's command does not pass on --clear-cache-threshold."""
    args = dataclasses.replace(args, clear_cache_threshold=flags.clear_cache_threshold)
    if flags.pack:
        others |= {"loss": packed_model.loss, "iterate_batches": batches.packed_batches}
    train(args=args, **others)
