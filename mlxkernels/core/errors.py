"""The package's exception and warning types."""

import warnings

_warned: set[str] = set()


class UnsupportedError(RuntimeError):
    """The back end or variant that was asked for cannot run this call."""


class MergeError(RuntimeError):
    """A merge cannot be done exactly and whole. No input has been changed."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"[merge_adapter] {self.cause}"


class FallbackWarning(RuntimeWarning):
    """A preferred path is unavailable, so another one runs. Results stay correct."""


def warn_once(message: str) -> None:
    """Issue a `FallbackWarning`, unless this process has issued the same one."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)
