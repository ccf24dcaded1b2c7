"""What the patch corrects in mlx-vlm's trainer. The faults are those of mlx-lm's."""

import copy
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching.mlx_vlm_private import COMPLETION_PREFIX, CONVERSATION, RENDER
from mlxkernels.lm.patching.patch_targets import MLX_VLM, Finder, Site
from mlxkernels.lm.training import updates
from mlxkernels.lm.training.answers import Chat, start_of_answer
from mlxkernels.lm.training.checkpoints import grad_checkpoint
from mlxkernels.lm.training.updates import MeanGradient

_UTILS, _CORE = f"{MLX_VLM}.trainer.common.utils", f"{MLX_VLM}.trainer.core"
_CHATS = f"{MLX_VLM}.trainer.vlm.cross_entropy.dataset"
_NEXT_TOKEN = f"{MLX_VLM}.trainer.datasets.next_token"
_COMMAND = f"{MLX_VLM}.train"
_COUNT = "pending_targets"  # in the metadata of a stopped run's state


def _apply_gradient_step(
    stock: object,
    model: Any,
    optimizer: Any,
    loss_value_and_grad: Callable[..., Any],
    batch: Any,
    previous_gradients: MeanGradient | None = None,
    *,
    update: bool,
    accumulation_steps: int,
    loss_args: Sequence[Any] = (),
    grad_clip: float | None = None,
    optimizer_update: Callable[..., None] | None = None,
) -> tuple[Array, Mapping[str, Array], MeanGradient | None]:
    output, gradient = loss_value_and_grad(model, batch, *loss_args)
    loss, metrics = importlib.import_module(_UTILS).normalize_loss_output(output)
    if previous_gradients is not None and previous_gradients[1] is None:
        previous_gradients = previous_gradients[0], metrics["weight"]  # stock saved no count
    mean = updates.joined(previous_gradients, gradient, metrics["weight"])
    if not update:
        return loss, metrics, mean
    _update(model, optimizer, mean, grad_clip, optimizer_update)
    return loss, metrics, None


def _apply_final(
    stock: object,
    model: Any,
    optimizer: Any,
    gradients: MeanGradient | None,
    total_steps: int,
    accumulation_steps: int,
    grad_clip: float | None = None,
    *,
    optimizer_update: Callable[..., None] | None = None,
) -> int:
    if gradients is None:
        return 0
    _update(model, optimizer, gradients, grad_clip, optimizer_update)
    namespace("mlx").eval(model.state, optimizer.state)
    return total_steps % accumulation_steps


def _update(model: Any, optimizer: Any, mean: MeanGradient, clip: float | None, how: Any) -> None:
    apply = importlib.import_module(_UTILS).apply_accumulated_gradients
    apply(model, optimizer, updates.share_of_this_worker(mean), 1, clip, optimizer_update=how)


def _save_if_finite(stock: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    updates.finite_weights(model)
    stock(model, *args, **kwargs)


def _save_trainer_state(stock: Callable[..., Path], trainer: Any, *counters: int) -> Path:
    """The file keeps its form, in which a pending gradient is the sum of its batches' means."""
    mx, pending = namespace("mlx"), trainer.accumulation
    if pending is None or not pending.microsteps:
        return stock(trainer, *counters)
    gradient, count = pending.gradients
    summed = updates.scaled(gradient, pending.microsteps)
    with patch_targets.applied([(pending, "gradients", summed)]):
        path = stock(trainer, *counters)
    arrays, metadata = mx.load(str(path), return_metadata=True)
    mx.eval(arrays)
    mx.save_safetensors(str(path), arrays, metadata | {_COUNT: str(count.item())})
    return path


def _restore_trainer_state(stock: Callable[..., Any], trainer: Any, path: Path, *rest: Any) -> Any:
    mx, counters = namespace("mlx"), stock(trainer, path, *rest)
    if (pending := trainer.accumulation).microsteps:
        count = mx.load(str(path), return_metadata=True)[1].get(_COUNT)
        mean = updates.scaled(pending.gradients, 1 / pending.microsteps)
        pending.gradients = mean, None if count is None else mx.array(float(count))
    return counters


def _find_in_command() -> Site:
    command = importlib.import_module(_COMMAND)
    if not hasattr(importlib.import_module(_UTILS).apply_gradient_step, "__wrapped__"):
        return Site("mlx-vlm saves its own pending gradients", [])
    changes = patch_targets.in_place(command, "save_trainer_state", _save_trainer_state)
    changes += patch_targets.in_place(command, "restore_trainer_state", _restore_trainer_state)
    return Site("a run of mlx-vlm's that resumes knows its pending targets", changes)


def _find_in_utils() -> Site:
    utils = importlib.import_module(_UTILS)
    changes = [
        *digests.replacing(utils, "apply_gradient_step", _apply_gradient_step, "32b89ac1"),
        *digests.replacing(utils, "apply_final_accumulated_gradients", _apply_final, "58e7f9c2"),
        *digests.replacing(utils, "grad_checkpoint", grad_checkpoint, "9db29aa1"),
        *patch_targets.in_place(utils, "save_trainable_weights", _save_if_finite),
    ]
    return Site("mlx-vlm's trainer weighs every target alike", changes)


def _find_in_core() -> Site:
    core = importlib.import_module(_CORE)
    changes = digests.replacing(core, "grad_checkpoint", grad_checkpoint, "20e35540")
    changes += patch_targets.in_place(core, "save_adapter", _save_if_finite)
    return Site("a block that mlx-vlm checkpoints keeps its dropout masks", changes)


def _text_before_answer(render: Callable[[Chat, bool], str], chat: Chat) -> str:
    whole = render(chat, False)
    return whole[: start_of_answer(render, chat, whole)]


def _process(stock: Callable[..., Any], self: Any, row: Mapping[str, Any]) -> Any:
    """`stock` renders the whole chat, and then the prompt, whose tokens it counts."""

    def render(chat: Chat, is_prompt: bool, *media: Any) -> Any:
        stock_render = getattr(self, RENDER)
        if not is_prompt:
            return stock_render(chat, False, *media)
        whole_chat = getattr(self, CONVERSATION)(row)
        return _text_before_answer(lambda *part: stock_render(*part, *media), whole_chat)

    stand_in = copy.copy(self)
    setattr(stand_in, RENDER, render)
    return stock(stand_in, row)


def _find_in_chats() -> Site:
    dataset = patch_targets.class_in(importlib.import_module(_CHATS), "VisionDataset")
    changes = digests.replacing(dataset, "process", _process, "6513e8c1")
    return Site("in mlx-vlm a masked prompt ends at its answer", changes)


def _completion_prefix(self: Any, conversation: Chat, num_images: int, num_audios: int) -> Any:
    def render(chat: Chat, adds_prompt: bool) -> str:
        media = {"num_images": num_images, "num_audios": num_audios}
        text: str = importlib.import_module(_NEXT_TOKEN).apply_chat_template(
            self.processor, self.config, chat, add_generation_prompt=adds_prompt, **media
        )
        return text

    last = conversation[-1] if isinstance(conversation, list) and conversation else None
    if not isinstance(last, dict) or last.get("role") != "assistant":
        return None
    return _text_before_answer(render, conversation)


def _find_in_next_token() -> Site:
    dataset = patch_targets.class_in(importlib.import_module(_NEXT_TOKEN), "VisionDataset")
    digests.require_source(dataset, COMPLETION_PREFIX, "2fc028c5")
    changes = [(dataset, COMPLETION_PREFIX, _completion_prefix)]
    return Site("so it does in mlx-vlm's datasets for the next token", changes)


FINDERS = [Finder(_UTILS, _find_in_utils), Finder(_CORE, _find_in_core)]
FINDERS += [Finder(_COMMAND, _find_in_command)]
FINDERS += [Finder(_CHATS, _find_in_chats), Finder(_NEXT_TOKEN, _find_in_next_token)]
