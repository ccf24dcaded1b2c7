"""Keeps a prompt cache from being used while an unfinished answer may have left drafts in it."""

import weakref
from collections.abc import Generator
from typing import Any, NoReturn, TypeAlias

Answer: TypeAlias = Generator[Any, None, None]

_HARMLESS = ("offset", "nbytes", "size", "empty")


class BorrowedCache:
    """Stands in the caller's list for one of `layers`, until the answer gives them back."""

    def __init__(self, answer: "weakref.ref[Answer]", layers: list[Any], index: int) -> None:
        self._answer, self._layers, self._index = answer, layers, index

    def __getattr__(self, name: str) -> Any:
        if name in _HARMLESS:
            return getattr(self._layers[self._index], name)
        return self._refuse()

    def _refuse(self, *arguments: object) -> NoReturn:
        raise RuntimeError(
            "[speculate] This prompt cache belongs to an unfinished answer, and may end in drafts. "
            "Close that generator, and then use the list that it was given."
        )

    __getitem__ = __setitem__ = _refuse


def lend(
    cache: list[Any], answer: "weakref.ref[Answer]", first: list[Any], last: list[Any]
) -> None:
    """`first` holds the layers at the start of `cache`, and `last` any at its end."""
    head, tail = (
        [BorrowedCache(answer, part, i) for i in range(len(part))] for part in (first, last)
    )
    cache[:] = [*head, *cache[len(head) : len(cache) - len(tail)], *tail]


def give_back(cache: list[Any]) -> None:
    """Quantizing may have replaced some of the layers meanwhile."""
    cache[:] = [x._layers[x._index] if isinstance(x, BorrowedCache) else x for x in cache]


def close(cache: object) -> None:
    """Ends any answer that is being written to this prompt cache, so that it can be used again."""
    if isinstance(cache, list) and cache and isinstance(cache[0], BorrowedCache):
        if (answer := cache[0]._answer()) is not None:
            answer.close()
        give_back(cache)  # it may be a copy of the list that the answer was given
