"""`mk.patch`: swapping functions into mlx-lm, and back out."""

import importlib
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from mlxkernels._errors import FallbackWarning
from mlxkernels.lm import gated_delta
from mlxkernels.lm.sites import Changed, Site

# Each of these checks mlx-lm's code, and says what to replace in it.
_FINDERS: tuple[Callable[[], Site], ...] = (gated_delta.find,)


class _Applied(NamedTuple):
    site: Site
    originals: dict[str, Any]
    holders: set["Patch"]


_lock = threading.Lock()
_applied: dict[Callable[[], Site], _Applied] = {}


class Patch:
    """What `patch` changed. mlx-lm is stock again once every live `Patch` has been undone."""

    def __init__(self) -> None:
        self._problems: list[str] = []

    @property
    def models(self) -> tuple[str, ...]:
        """The mlx-lm model modules that this patch has running on mlxkernels."""
        return tuple(model for site in self._sites() for model in site.models)

    def undo(self) -> None:
        """Withdraw this patch. Calling it again does nothing."""
        with _lock:
            for find, (site, originals, holders) in list(_applied.items()):
                holders.discard(self)
                if not holders:
                    del _applied[find]
                    for name, original in originals.items():
                        # Someone else's later replacement is not ours to remove.
                        if getattr(site.module, name) is site.replacements[name]:
                            setattr(site.module, name, original)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = [
            f"{site.module.__name__}: {' and '.join(site.replacements)} run on "
            f"mlxkernels.{site.op}, for {', '.join(site.models)}"
            for site in self._sites()
        ]
        return "\n".join(lines + self._problems) or "mlxkernels patch: undone"

    def _sites(self) -> list[Site]:
        return [applied.site for applied in list(_applied.values()) if self in applied.holders]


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
        for find in _FINDERS:
            if find not in _applied:
                try:
                    site = find()
                except Changed as change:
                    problem = f"[patch] mlx-lm {version} is left alone: {change}."
                    result._problems.append(problem)
                    warnings.warn(problem, FallbackWarning, stacklevel=2)
                    continue
                originals = {name: getattr(site.module, name) for name in site.replacements}
                vars(site.module).update(site.replacements)
                _applied[find] = _Applied(site, originals, set())
            _applied[find].holders.add(result)
    return result
