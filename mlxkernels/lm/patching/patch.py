"""`mk.patch`: swapping functions into mlx-lm and mlx-vlm, and back out."""

import copy
import importlib
from typing import Any, Self

from mlxkernels.core import hardware
from mlxkernels.core.checks import Checker
from mlxkernels.lm import dense as dense_parts
from mlxkernels.lm import metal_sampler
from mlxkernels.lm.cache import attention, caches, paged_files, prompt_store
from mlxkernels.lm.cache import options as cache_options
from mlxkernels.lm.cache.history import Options
from mlxkernels.lm.dense import standing_in
from mlxkernels.lm.experts import patching as experts
from mlxkernels.lm.families import gated_delta, ssd
from mlxkernels.lm.families.table import FAMILIES
from mlxkernels.lm.patching.installation import Installation, lock, wait_for_imports
from mlxkernels.lm.patching.patch_targets import MLX_LM, MLX_VLM, Finder, is_installed
from mlxkernels.lm.patching.report import Finding, State, as_table, findings
from mlxkernels.lm.serving import (
    batch_generate,
    generating_thread,
    nan_logits,
    server,
    server_exit,
    server_models,
    server_requests,
)
from mlxkernels.lm.speculation import drafting
from mlxkernels.lm.speculation.decoder import check_draft
from mlxkernels.lm.speculation.row import DraftCounts, total
from mlxkernels.lm.step import compiled, edits, recordings
from mlxkernels.lm.step import models as step_models
from mlxkernels.lm.training import answers, checkpoints, head_loss, loop, vlm

_FINDERS = [*gated_delta.FINDERS, *ssd.FINDERS, *(family.finder for family in FAMILIES)]
_FINDERS += experts.FINDERS
_FINDERS += [Finder(MLX_LM, part.find) for part in (prompt_store, attention, drafting, paged_files)]
_FINDERS += [Finder(MLX_LM, part.find) for part in (cache_options, nan_logits, batch_generate)]
# The order matters: `server_models` wraps `server_requests`.
_SERVER_PARTS = server, server_requests, server_models, server_exit, generating_thread
_FINDERS += [Finder(f"{MLX_LM}.server", part.find) for part in _SERVER_PARTS]
_FINDERS += [Finder(head_loss.TRAINER, part.find) for part in (head_loss, checkpoints, loop)]
_FINDERS += [Finder(answers.DATASETS, answers.find), *vlm.FINDERS]
_MAX_COUNT = 4096
_FAST_ENOUGH = "MLX has good kernels for it on a GPU or a Mac"

_GROUPS = {
    "everywhere": _FINDERS,
    "dense": dense_parts.FINDERS,
    "sampler": [metal_sampler.FINDER],
    "edits": [edits.FINDER],
    "step": [step_models.FINDER],
}

_live: list["Patch"] = []  # the latest decides the settings
_installed: dict[str, Installation] = {}  # each group that some live patch wants


class Patch:
    """What `patch` changed. The libraries are stock again once every live `Patch` is undone."""

    _options = Options(window=0, snapshots=0)
    _groups: tuple[str, ...] = ()
    _draft: object = None
    _before = DraftCounts()  # of the drafts in this process when it was made

    @property
    def models(self) -> tuple[str, ...]:
        """The mlx-lm model types that this patch has running on mlxkernels."""
        sites = [site for part in self._in_full() for site in part.sites]
        return tuple(model for site in sites for model in site.models)

    def report(self, model: Any) -> str:
        """For each kind of layer in a model: whether it is ours, on which kernel, and why.

        The model may be mlx-lm's, mlx-vlm's or your own. It is not changed. The kernels that it
        needs are built, as they would be at its first call.

        Raises:
            TypeError: `model` is not an `mlx.nn.Module`.
        """
        lines = [as_table(self._findings(model))]
        if recordings.is_on:
            lines.append(f"Its step: {step_models.status(model)}")
        return "\n".join(lines)

    def _findings(self, model: Any) -> list[Finding]:
        """They tell what runs now, which the latest live patch decides."""
        latest = _live[-1] if _live else self
        problems = {key: why for part in latest._parts() for key, why in part.problems.items()}
        why_not_dense = "the patch has dense=False" if hardware.is_on_a_slow_cpu() else _FAST_ENOUGH
        state = State(bool(_live), problems, None if standing_in.is_on else why_not_dense)
        return findings(model, state)

    def _parts(self) -> list[Installation]:
        return [_installed[group] for group in self._groups] if self in _live else []

    def _in_full(self) -> list[Installation]:
        """Its parts, once they have seen all of mlx-lm."""
        for part in self._parts():
            part.import_all(MLX_LM)
        return self._parts()

    def undo(self) -> None:
        """Withdraw this patch. Calling it again does nothing."""
        with lock:
            if self in _live:
                _live.remove(self)
                _follow_live_patches()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        if not (parts := self._in_full()):
            return "mlxkernels patch: undone"
        lines = [site.summary for part in parts for site in part.sites]
        if is_installed(MLX_VLM):
            lines.append("each model of mlx-vlm is patched when it is imported")
        drafts = DraftCounts(
            total.drafted - self._before.drafted, total.accepted - self._before.accepted
        )
        lines += [str(drafts)] if drafts.drafted else []
        return "\n".join(lines + [warning for part in parts for warning in part.warnings])


def _follow_live_patches() -> None:
    latest = _live[-1] if _live else Patch()  # a new one has the settings of stock
    caches.defaults, standing_in.is_on = latest._options, "dense" in latest._groups
    metal_sampler.is_on = "sampler" in latest._groups
    drafting.draft = latest._draft
    recordings.is_on, recordings.is_compiled = "step" in latest._groups, "edits" in latest._groups
    for group in reversed(list(_installed)):
        if not any(group in live._groups for live in _live):
            _installed.pop(group).undo()
    for group in latest._groups:
        if group not in _installed:
            _installed[group] = Installation(_GROUPS[group])
            _installed[group].start()


def _groups_for_whole_models() -> tuple[str, ...]:
    sampler = ("sampler",) if metal_sampler.suits_device() else ()
    if compiled.suits_device():
        return "edits", "step", *sampler
    return ("dense", "step", *sampler) if hardware.is_on_a_slow_cpu() else sampler


def patch(
    *, rollback_window: int = 16, snapshots: int = 0, dense: bool = True, draft: Any = None
) -> Patch:
    """Make mlx-lm and mlx-vlm run on these kernels, for models built before or after this call.

    It imports neither: a module that is imported later is patched then. Code that no longer does
    what we expect is left alone, with a `FallbackWarning`.

    Args:
        rollback_window: How many of its latest tokens a new recurrent cache can take back, up to
            4,096. 0 turns that off.
        snapshots: How many older states it keeps for each sequence, up to 4,096. mlx-lm's server
            resumes from them when a prompt leaves a stored one midway.
        dense: On a CPU, also run linear layers, norms, RoPE, attention and the sampler on our
            kernels. This reaches every MLX model in the process. On Metal, run the sampler's top-k
            and top-p on ours. On both, record a model's decoding step.
        draft: Makes mlx-lm's `stream_generate`, `generate`, `batch_generate`, `chat` and server
            speculate: with "lookup", with "mtp" for the loaded model's own head, or with a head or
            a second model. `print(patch)` then tells the share of drafts that were accepted.

    Raises:
        ImportError: Neither library is installed.
    """
    check = Checker("patch")
    options = Options(
        check.count("rollback_window", rollback_window, 0, _MAX_COUNT),
        check.count("snapshots", snapshots, 0, _MAX_COUNT),
    )
    wants_dense = check.flag("dense", dense)
    if options.snapshots and not options.window:
        raise check.value_error("snapshots need a rollback_window above 0.")
    if not is_installed(MLX_LM) and not is_installed(MLX_VLM):
        raise ImportError("[patch] mlx-lm is not installed. The `lm` extra installs it.")
    importlib.import_module("mlx.nn")
    check_draft(check, draft, [None, *drafting.NAMES])

    result = Patch()
    result._options, result._draft, result._before = options, draft, copy.copy(total)
    result._groups = ("everywhere", *_groups_for_whole_models()) if wants_dense else ("everywhere",)
    wait_for_imports([finder for group in _GROUPS.values() for finder in group])
    with lock:
        _live.append(result)
        try:
            _follow_live_patches()
        except BaseException:  # such as a warning that the caller has made an error
            result.undo()
            raise
    return result
