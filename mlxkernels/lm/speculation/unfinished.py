"""Answers that their callers have left unfinished. Such a cache may still end in drafts."""

import weakref
from collections.abc import Generator
from typing import Any

# An entry's list is alive as long as its generator is, so its id stays its own.
_running: weakref.WeakValueDictionary[int, Generator[Any, None, None]] = (
    weakref.WeakValueDictionary()
)


def note(cache: list[Any], answer: Generator[Any, None, None]) -> None:
    _running[id(cache)] = answer


def close(cache: object) -> None:
    """Ends any answer that is being written to this prompt cache, so that it can be used again."""
    if (answer := _running.pop(id(cache), None)) is not None:
        answer.close()
