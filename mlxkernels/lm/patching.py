"""`mk.patch`: swapping functions into mlx-lm, and back out."""

import importlib
import inspect
import threading
import warnings
from typing import Any, Self

from mlxkernels._errors import FallbackWarning
from mlxkernels.lm import gated_delta, ssd
from mlxkernels.lm.families import FAMILIES, Finder
from mlxkernels.lm.sites import Changed, Site

# Each of these checks mlx-lm's code and says what to replace in it. One may need an earlier one.
_FINDERS: list[Finder] = [gated_delta.find, ssd.find, *FAMILIES]
_ABSENT = object()


class _Installation:
    """All that is changed while any `Patch` is live."""

    def __init__(self, version: str) -> None:
        self.sites: dict[Finder, Site] = {}
        self.problems: list[str] = []
        for find in _FINDERS:
            if (needed := getattr(find, "needs", None)) is None or needed in self.sites:
                try:
                    self.sites[find] = find()
                except Changed as change:
                    self.problems.append(
                        f"[patch] Part of mlx-lm {version} is left alone: {change}."
                    )
        self._undo: list[tuple[Any, str, Any, Any]] = []

    def apply(self) -> None:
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
    return vars(owner).get(name, _ABSENT) if inspect.isclass(owner) else getattr(owner, name)


_lock = threading.Lock()
_live: dict["Patch", _Installation] = {}


class Patch:
    """What `patch` changed. mlx-lm is stock again once every live `Patch` has been undone."""

    @property
    def models(self) -> tuple[str, ...]:
        """The mlx-lm model types that this patch has running on mlxkernels."""
        sites = _live[self].sites.values() if self in _live else ()
        return tuple(model for site in sites for model in site.models)

    def undo(self) -> None:
        """Withdraw this patch. Calling it again does nothing."""
        with _lock:
            if (installation := _live.pop(self, None)) and not _live:
                installation.undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        if (installation := _live.get(self)) is None:
            return "mlxkernels patch: undone"
        return "\n".join(
            [site.summary for site in installation.sites.values()] + installation.problems
        )


def patch() -> Patch:
    """Make stock mlx-lm run on these kernels, for models built before or after this call.

    Code that no longer looks as expected is left alone, with a `FallbackWarning`.

    Raises:
        ImportError: mlx-lm is not installed.
    """
    try:
        version = importlib.import_module("mlx_lm").__version__
    except ImportError as error:
        message = f"[patch] mlx-lm cannot be imported ({error}). The `lm` extra installs it."
        raise ImportError(message) from error

    result = Patch()
    with _lock:
        if (installation := next(iter(_live.values()), None)) is None:
            installation = _Installation(version)
            for problem in installation.problems:
                warnings.warn(problem, FallbackWarning, stacklevel=2)
            installation.apply()
        _live[result] = installation
    return result
