"""What `mlxkernels lm lora` changes in mlx-lm's command, besides the patch."""

import contextlib
import dataclasses
import functools
import importlib
import json
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlxkernels.core.arrays import namespace
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm.patching import patch_targets
from mlxkernels.lm.serving.nan_logits import NanLogits
from mlxkernels.lm.training import batches, loop, packed_model
from mlxkernels.lm.training.data_files import BadData, load_local_dataset
from mlxkernels.lm.training.packing_trial import require_packable

_CONFIG = "adapter_config.json"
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
    changes.append(patch_targets.around(lora, "evaluate", _evaluate))
    with patch_targets.applied(changes), loop.without_compiling():
        yield


def _train_model(pack: bool, stock: Callable[..., Any], args: Any, model: Any, *rest: Any) -> Any:
    """The trial comes before mlx-lm writes anything into the adapter's folder."""
    lora = patch_targets.module("lora")
    if args.lr_schedule and lora.build_parser().parse_args().learning_rate is not None:
        _log.info("--learning-rate takes the place of the configuration file's lr_schedule.")
        args.lr_schedule = None
    if args.resume_adapter_file is not None:
        _require_resumable(args)
    # A configuration file may ask for packing too, and mlx-lm records it beside the adapter.
    args.pack = pack or getattr(args, "pack", False)
    with contextlib.ExitStack() as stack:
        if args.pack:
            stack.enter_context(packed_model.hooks())
            require_packable(model, args.max_seq_length)
        module_class = importlib.import_module("mlx.nn").Module
        changes = [
            (lora, "train", functools.partial(_train, lora.train, args)),
            (lora, "save_config", lambda config, file: None),  # it is saved with the weights
            patch_targets.around(module_class, "load_weights", _load_weights),
        ]
        save_config = functools.partial(_save_config, lora.save_config, args)
        stack.callback(loop.after_saving.reset, loop.after_saving.set(save_config))
        stack.enter_context(patch_targets.applied(changes))
        return stock(args, model, *rest)


def _save_config(stock: Callable[..., None], args: Any) -> None:
    """mlx-lm saves it first, so a run that fails would spoil an earlier adapter in its folder."""
    with loop.replacing(Path(args.adapter_path, _CONFIG)) as partial:
        stock(dict(vars(args)), partial)


def _load_weights(stock: Callable[..., Any], model: Any, file: str, strict: bool = True) -> Any:
    """mlx-lm resumes without the tensors that have no place in the model, and from any shapes."""
    own = dict(importlib.import_module("mlx.utils").tree_flatten(model.parameters()))
    saved = namespace("mlx").load(file)
    if lost := sorted(x for x in saved if x not in own or own[x].shape != saved[x].shape):
        raise BadData(
            f"{len(lost)} tensors of {file}, such as {lost[0]}, have no place in this run. "
            "Give the --num-layers, --fine-tune-type and rank with which it was trained."
        )
    return stock(model, file, strict)


def _require_resumable(args: Any) -> None:
    file = Path(args.resume_adapter_file)
    if not file.is_file():
        raise BadData(f"--resume-adapter-file is {file}, which is not a file.")
    if args.config is None and args.fine_tune_type != "full" and file.with_name(_CONFIG).is_file():
        earlier = json.loads(file.with_name(_CONFIG).read_bytes()).get("lora_parameters") or {}
        if earlier.get("scale") not in (None, scale := args.lora_parameters["scale"]):
            raise BadData(
                f"{file} was trained with a scale of {earlier['scale']}, and this run has the "
                f"default of {scale}. Give lora_parameters in a --config file."
            )


def _train(train: Callable[..., None], flags: Any, args: Any, **others: Any) -> None:
    """mlx-lm's command does not pass on --clear-cache-threshold."""
    args = dataclasses.replace(args, clear_cache_threshold=flags.clear_cache_threshold)
    if flags.pack:
        others |= {"loss": packed_model.loss, "iterate_batches": batches.packed_batches}
    train(args=args, **others)
    if namespace("mlx").distributed.init().rank() == 0:
        loop.after_saving.get()()  # for an mlx-lm whose own loop has run


def _evaluate(stock: Callable[..., float], **arguments: Any) -> float:
    """For --test."""
    if math.isnan(loss := stock(**arguments)):
        raise NanLogits()
    return loss
