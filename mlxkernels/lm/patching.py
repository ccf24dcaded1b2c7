"""`mk.patch`: swapping functions into mlx-lm, and back out."""

import copy
import importlib
import inspect
import threading
import warnings
from collections.abc import Sequence
from typing import Any, Self

from mlxkernels.core import hardware
from mlxkernels.core.arrays import namespace
from mlxkernels.core.checks import Checker
from mlxkernels.core.errors import FallbackWarning
from mlxkernels.lm import attention, drafting, gated_delta, paged_files, server, serving, ssd
from mlxkernels.lm import dense as dense_parts
from mlxkernels.lm.dense import standing_in
from mlxkernels.lm.families import FAMILIES, Finder
from mlxkernels.lm.patch_targets import Changed, Site
from mlxkernels.lm.speculation.loop import Tally
from mlxkernels.lm.speculation.speculate import total
from mlxkernels.rollback import caches
from mlxkernels.rollback.replay_log import Options

# Each of these checks mlx-lm's code and says what to replace in it. One may need an earlier one.
_FINDERS: list[Finder] = [gated_delta.find, ssd.find, *FAMILIES, serving.find, attention.find]
_FINDERS += [drafting.find, server.find, paged_files.find]
_ABSENT = object()
_MAX_COUNT = 4096


class _Installation:
    """Changes that are made together, and undone together."""

    def __init__(self, finders: Sequence[Finder], version: str) -> None:
        self.sites: dict[Finder, Site] = {}
        self.problems: list[str] = []
        for find in finders:
            if (needed := getattr(find, "needs", None)) is None or needed in self.sites:
                try:
                    self.sites[find] = find()
                except Changed as change:
                    self.problems.append(
                        f"[patch] Part of mlx-lm {version} is left alone: {change}."
                    )
        self._undo: list[tuple[Any, str, Any, Any]] = []

    def apply(self) -> None:
        for problem in self.problems:
            warnings.warn(problem, FallbackWarning, stacklevel=3)
        for site in self.sites.values():
            for owner, name, value in site.changes:
                self._undo.append((owner, name, value, _own(owner, name)))
                setattr(owner, name, value)

    def undo(self) -> None:
        for owner, name, value, original in reversed(self._undo):
            if _own(owner, name) is not value:
                continue  # someone else's later replacement is not ours to remove
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _own(owner: Any, name: str) -> Any:
    """An attribute as it is stored, and not one that a class inherits."""
    return (
        vars(owner).get(name, _ABSENT) if inspect.isclass(owner) else getattr(owner, name, _ABSENT)
    )


_lock = threading.Lock()
_live: dict["Patch", _Installation] = {}


class Patch:
    """What `patch` changed. mlx-lm is stock again once every live `Patch` has been undone."""

    _options = Options(window=0, snapshots=0)
    _dense: _Installation | None = None
    _draft: object = None
    _before = Tally()  # of the drafts in this process when it was made

    @property
    def models(self) -> tuple[str, ...]:
        """The mlx-lm model types that this patch has running on mlxkernels."""
        sites = _live[self].sites.values() if self in _live else ()
        return tuple(model for site in sites for model in site.models)

    def undo(self) -> None:
        """Withdraw this patch. Calling it again does nothing."""
        with _lock:
            installation = _live.pop(self, None)
            if installation and self._dense and _dense_in_place() is None:
                self._dense.undo()
            if installation and not _live:
                installation.undo()
            latest = next(reversed(_live), Patch)
            caches.defaults, standing_in.is_on = latest._options, latest._dense is not None
            drafting.draft = latest._draft

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        if (installation := _live.get(self)) is None:
            return "mlxkernels patch: undone"
        parts = [installation, self._dense] if self._dense else [installation]
        summaries = [site.summary for part in parts for site in part.sites.values()]
        drafts = Tally(total.drafted - self._before.drafted, total.accepted - self._before.accepted)
        summaries += [str(drafts)] if drafts.drafted else []
        return "\n".join(summaries + [problem for part in parts for problem in part.problems])


def _dense_in_place() -> _Installation | None:
    return next((live._dense for live in _live if live._dense), None)


def _is_on_a_slow_cpu() -> bool:
    """On a Mac, MLX's own CPU ops have Accelerate behind them."""
    return hardware.mlx_platform() == "cpu" and not namespace("mlx").metal.is_available()


def patch(
    *, rollback_window: int = 16, snapshots: int = 0, dense: bool = True, draft: Any = None
) -> Patch:
    """Make stock mlx-lm run on these kernels, for models built before or after this call.

    Code that no longer looks as expected is left alone, with a `FallbackWarning`.

    Args:
        rollback_window: How many of its latest tokens a new recurrent cache can take back, up to
            4,096. 0 turns that off.
        snapshots: How many older states it keeps for each sequence, up to 4,096. mlx-lm's server
            resumes from them when a prompt leaves a stored one midway.
        dense: On a CPU, also run linear layers, norms, RoPE, attention and the sampler on our
            kernels. This reaches every MLX model in the process. On a GPU or a Mac it does nothing.
        draft: Makes `stream_generate`, and so `generate`, `chat` and the server, speculate: with
            "lookup", with "mtp" for the loaded model's own head, or with a head or a second model.
            `print(patch)` then tells the share of drafts that were accepted.

    Raises:
        ImportError: mlx-lm is not installed.
    """
    check = Checker("patch")
    options = Options(
        check.count("rollback_window", rollback_window, 0, _MAX_COUNT),
        check.count("snapshots", snapshots, 0, _MAX_COUNT),
    )
    wants_dense = check.flag("dense", dense)
    if options.snapshots and not options.window:
        raise check.value_error("snapshots need a rollback_window above 0.")
    try:
        version = importlib.import_module("mlx_lm").__version__
    except ImportError as error:
        message = f"[patch] mlx-lm cannot be imported ({error}). The `lm` extra installs it."
        raise ImportError(message) from error

    result = Patch()
    result._draft, result._before = drafting.checked_draft(check, draft), copy.copy(total)
    with _lock:
        if (installation := next(iter(_live.values()), None)) is None:
            installation = _Installation(_FINDERS, version)
            installation.apply()
        if wants_dense and _is_on_a_slow_cpu():
            result._dense = _dense_in_place() or _Installation(dense_parts.FINDERS, version)
            if _dense_in_place() is None:
                result._dense.apply()
        _live[result] = installation
        standing_in.is_on = result._dense is not None
        if serving.find in installation.sites:
            result._options = options
        caches.defaults, drafting.draft = result._options, result._draft
    return result
