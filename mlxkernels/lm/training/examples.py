"""The examples of a dataset as the trainer sees them: cut to length, and each with a target."""

import logging
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

from mlxkernels.core import progress
from mlxkernels.lm.training.data_files import BadData

_READ_AT_ONCE = 2000  # a larger dataset is tokenized as training reaches it
_log = logging.getLogger("mlxkernels")


class Example(NamedTuple):
    tokens: Sequence[int]
    first_target: int  # the tokens before this are the prompt

    @property
    def size(self) -> int:
        """Its last token is only a target, and takes no place in a row."""
        return len(self.tokens) - 1


class Examples:
    """Reads a dataset, and counts what `max_length` takes from it."""

    def __init__(self, dataset: Any, max_length: int, title: str) -> None:
        self._dataset, self._max_length, self._title = dataset, max_length, title
        self._read: set[int] = set()
        self._cut: set[int] = set()
        self._left_out: set[int] = set()
        self._reported = 0, 0
        if not len(dataset):
            raise BadData(f"there is no {title} example.")
        with progress.shown(lambda: f"tokenizing {title} example {len(self._read) + 1}"):
            self.at(range(min(len(dataset), _READ_AT_ONCE)))

    def at(self, indices: Sequence[int]) -> list[Example]:
        """Those of these examples that have a target.

        Raises:
            BadData: It has now read every example, and none has one.
        """
        examples = []
        for index in indices:
            item = self._tokenized(index)
            has_prompt = len(item) == 2 and not isinstance(item[0], Integral)
            tokens, first_target = item if has_prompt else (item, 0)
            self._read.add(index)
            if max(first_target, 1) >= min(len(tokens), self._max_length):
                self._left_out.add(index)
                continue
            if len(tokens) > self._max_length:
                self._cut.add(index)
            examples.append(Example(tokens[: self._max_length], first_target))
        if len(self._left_out) == len(self._dataset):
            raise BadData(
                f"no {self._title} example has a target in its first {self._max_length} tokens. "
                "Raise --max-seq-length."
            )
        return examples

    def _tokenized(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except Exception as error:  # a chat template may raise anything
            cause = f"{type(error).__name__}: {error}"
            raise BadData(f"{self._title} example {index + 1} cannot be read ({cause}).") from error

    def report(self) -> None:
        """Warns of what has been cut or left out, unless that is the same as the last time."""
        left_out, cut = counts = len(self._left_out), len(self._cut)
        if counts == self._reported:
            return
        self._reported, length = counts, self._max_length
        of_all = f"of {len(self._read)} {self._title} examples"
        if left_out:
            cause = f"no target lies in their first {length} tokens"
            _log.warning("Left out %d %s: %s. See --max-seq-length.", left_out, of_all, cause)
        if cut:
            _log.warning("Cut %d %s to %d tokens. See --max-seq-length.", cut, of_all, length)
