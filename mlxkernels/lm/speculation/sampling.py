"""Draws a row's tokens, with its processors and its sampler called as in plain decoding."""

import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, namespace


class Draw(NamedTuple):
    """Both may be lazy."""

    token: Array  # [1]
    logprobs: Array  # [vocabulary]


class Sampling:
    def __init__(self, sampler: Callable[..., Array] | None, processors: Sequence[Any]) -> None:
        greedy = importlib.import_module("mlx_lm.sample_utils").greedy_sampler
        self._sampler, self._processors = sampler or greedy, processors
        self._is_greedy = not processors and inspect.unwrap(self._sampler) is inspect.unwrap(greedy)
        self._seen: Array | None = None

    def read(self, tokens: Array) -> None:
        if self._processors:
            given = [tokens] if self._seen is None else [self._seen, tokens]
            self._seen = namespace("mlx").concatenate(given)

    def draw(self, logits: Array) -> Draw:
        """The next token, from logits of `[1, vocabulary]`."""
        for processor in self._processors:
            logits = processor(self._seen, logits)
        logprobs = _normalized(logits)
        token = self._sampler(logprobs)
        self.read(token)
        return Draw(token, logprobs[0])

    def draws(self, logits: Array) -> Iterator[tuple[int, Array]]:
        """For consecutive positions. One is drawn from only if it is asked for."""
        if not self._is_greedy:
            for place in range(len(logits)):
                token, logprobs = self.draw(logits[place : place + 1])
                yield token.tolist()[0], logprobs
            return
        logprobs = _normalized(logits)
        for place, token in enumerate(self._sampler(logprobs).tolist()):
            yield token, logprobs[place]

    def _draw_or_fail(self, logits: Array) -> Draw | Exception:
        try:
            return self.draw(logits)
        except Exception as error:  # a processor or a sampler may raise anything
            return error


def draw_for_each(samplings: Sequence[Sampling], logits: Array) -> list[Draw | Exception]:
    """A token for each row of a batch. Rows that share a sampler share its call."""
    sampler = samplings[0]._sampler
    if len(samplings) == 1 or any(x._processors or x._sampler is not sampler for x in samplings):
        return [x._draw_or_fail(logits[row : row + 1]) for row, x in enumerate(samplings)]
    logprobs = _normalized(logits)
    tokens = sampler(logprobs)
    return [Draw(tokens[row : row + 1], logprobs[row]) for row in range(len(samplings))]


def _normalized(logits: Array) -> Array:
    logprobs: Array = logits - namespace("mlx").logsumexp(logits, axis=-1, keepdims=True)
    return logprobs
