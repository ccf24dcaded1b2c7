"""The loop of speculative decoding.

Every token is drawn from the target's own distribution, one after another, exactly as in plain
decoding. A draft is accepted if it is the token that was drawn, and only then are the logits that
follow it used. So the drafter can change the speed, and nothing else.
"""

import importlib
import inspect
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.cache.options import quantizable
from mlxkernels.lm.serving.nan_logits import require_probability
from mlxkernels.lm.speculation.cached_model import CachedModel
from mlxkernels.lm.speculation.drafters import Drafter
from mlxkernels.lm.speculation.scheduler import MOST_DRAFTS, DraftScheduler

# A token, the log-probabilities from which it was drawn, and whether a draft had guessed it.
Step: TypeAlias = tuple[int, Array, bool]

_MOST_REPLAYED = 8  # tokens that a cache may lag behind, before a plain step brings it up
_TOKENS_BETWEEN_CLEARS = 256


@dataclass
class DraftCounts:
    drafted: int = 0
    accepted: int = 0

    def __str__(self) -> str:
        share = f" ({self.accepted / self.drafted:.0%})" if self.drafted else ""
        return f"{self.accepted} of {self.drafted} drafts were accepted{share}"


class Quantizer(NamedTuple):
    """mlx-lm's rule: after a step, a cache of `start` tokens or more is quantized."""

    start: int
    group_size: int
    bits: int | None

    def apply(self, layers: list[Any]) -> None:
        if self.bits is not None:
            importlib.import_module("mlx_lm.generate").maybe_quantize_kv_cache(layers, *self)

    def room(self, layers: list[Any]) -> float:
        """The most tokens in one step, so that each meets the cache that it would meet alone."""
        rooms = [self.start - layer.offset for layer in quantizable(layers)] if self.bits else []
        return min(rooms, default=float("inf"))


class Sampling:
    """Draws one token after another. Processors and the sampler are called as in plain decoding."""

    def __init__(self, sampler: Callable[..., Array] | None, processors: Sequence[Any]) -> None:
        greedy = importlib.import_module("mlx_lm.sample_utils").greedy_sampler
        self._sampler, self._processors = sampler or greedy, processors
        self._is_greedy = not processors and inspect.unwrap(self._sampler) is inspect.unwrap(greedy)
        self._seen: Array | None = None

    def read(self, tokens: Array) -> None:
        if self._processors:
            given = [tokens] if self._seen is None else [self._seen, tokens]
            self._seen = namespace("mlx").concatenate(given)

    def draw(self, logits: Array) -> tuple[Array, Array]:
        """From `[1, vocabulary]`, the token as `[1]` and its log-probabilities. Both are lazy."""
        for processor in self._processors:
            logits = processor(self._seen, logits)
        logprobs = logits - namespace("mlx").logsumexp(logits, axis=-1, keepdims=True)
        token = self._sampler(logprobs)
        self.read(token)
        return token, logprobs[0]

    def draws(self, logits: Array) -> Iterator[tuple[int, Array]]:
        """For each row in turn. A row is drawn from only if it is asked for."""
        if not self._is_greedy:
            for row in range(len(logits)):
                token, logprobs = self.draw(logits[row : row + 1])
                yield token.tolist()[0], logprobs
            return
        logprobs = logits - namespace("mlx").logsumexp(logits, axis=-1, keepdims=True)
        for row, token in enumerate(self._sampler(logprobs).tolist()):
            yield token, logprobs[row]


def accepts(drawn: int, draft: int) -> bool:
    return drawn == draft


class Speculation:
    """One answer. `fixed` is the number of drafts in a step, or None to adapt it."""

    def __init__(
        self,
        model: Any,
        layers: list[Any],
        drafter: Drafter,
        sampling: Sampling,
        quantize: Quantizer,
        fixed: int | None,
    ) -> None:
        self._mx = namespace("mlx")
        self._cached, self._drafter = CachedModel(drafter.run_target(model), layers), drafter
        self._sampling, self._quantize, self._fixed = sampling, quantize, fixed
        # The ranks of a sharded model must all make the same choices.
        is_alone = self._mx.distributed.init().size() == 1
        self._scheduler = DraftScheduler(drafter.priors, drafter.step_cost, timed=is_alone)
        self._vocabulary = 0  # until the first logits
        self._embeddings: Array | None = None  # of the prompt, in place of its tokens' own
        self.counts = DraftCounts()
        self.tokens: list[int] = []  # of the prompt, and those that have been drawn
        self._agreed = 0  # how many of the tokens in the cache are known to be right
        self._shown = 0  # how many of their hidden states the drafter has seen

    def prefill(
        self,
        prompt: list[int],
        embeddings: Array | None,
        step: int,
        progress: Callable[[int, int], None],
    ) -> None:
        """Runs all but the last token."""
        mx, self._embeddings = self._mx, embeddings
        self._sampling.read(mx.array(prompt))
        for start in range(0, len(prompt) - 1, step):
            progress(start, len(prompt))
            self._add(prompt[start : min(start + step, len(prompt) - 1)])
            self._feed_known(mx.array(self.tokens[self._cached.held :]))
            self._drafter.catch_up()
            mx.eval([layer.state for layer in self._cached.layers])
            mx.clear_cache()
        self._add(prompt[-1:])

    def answer(self, max_tokens: float) -> Generator[Step, None, None]:
        end, cleared = len(self.tokens) + max_tokens, len(self.tokens)
        while len(self.tokens) < end:
            kinds = self._kinds(end)
            yield from self._drafted_step(kinds, end) if kinds else self._plain_steps(end)
            if len(self.tokens) >= cleared + _TOKENS_BETWEEN_CLEARS:
                cleared = len(self.tokens)
                self._mx.clear_cache()

    def finish(self, length: int, was_interrupted: bool) -> None:
        """Makes the cache hold the first `length` tokens, and no other.

        An exception may have come at any point of a step, even between two layers.
        """
        del self.tokens[length:]
        if was_interrupted:
            self._cached.recover(length)
        else:
            self._drop_drafts()
        if self._cached.held < len(self.tokens):
            self._feed_known(self._mx.array(self.tokens[self._cached.held :]))
        self._drafter.finish(length, was_interrupted)
        self._cached.async_eval()

    def _kinds(self, end: float) -> list[int]:
        """Those of the drafts that the next step should have."""
        behind = max(len(self.tokens) - self._cached.held, 1)
        most: float = MOST_DRAFTS if self._fixed is None else self._fixed
        most = min(most, end - len(self.tokens) - (self._fixed is None))
        most = min(
            most, self._quantize.room(self._cached.layers) - behind, self._cached.room() - behind
        )
        if most < 1 or behind > _MOST_REPLAYED or not self._vocabulary or self._is_in_embeddings():
            return []
        kinds = self._drafter.kinds(int(most))
        return kinds if self._fixed else kinds[: self._scheduler.choose(kinds)]

    def _is_in_embeddings(self) -> bool:
        return self._embeddings is not None and self._cached.held < len(self._embeddings)

    def _plain_steps(self, end: float) -> Iterator[Step]:
        """At least one token. Like mlx-lm, it starts on the next before it reads the last."""
        mx = self._mx
        drawn, logprobs = self._start_step(mx.array(self.tokens[self._cached.held :]))
        for index in itertools.count():
            began = perf_counter()
            goes_on = len(self.tokens) + 1 < end and not self._kinds(end)
            following = self._start_step(drawn) if goes_on else None
            require_probability(drawn.tolist()[0], logprobs)
            self._add(drawn.tolist())
            self._scheduler.after_plain_step(perf_counter() - began if index and goes_on else None)
            yield self.tokens[-1], logprobs, False
            if following is None:
                return
            drawn, logprobs = following
            if len(self.tokens) % _TOKENS_BETWEEN_CLEARS == 0:
                mx.clear_cache()

    def _start_step(self, tokens: Array) -> tuple[Array, Array]:
        logits = self._feed_known(tokens)
        drawn, logprobs = self._sampling.draw(logits[:, -1])
        self._mx.async_eval(drawn, logprobs)
        return drawn, logprobs

    def _drafted_step(self, kinds: list[int], end: float) -> Iterator[Step]:
        began, first = perf_counter(), self._cached.held
        drafts = self._drafter.propose(len(kinds), self._vocabulary)
        fed = [*self.tokens[first:], *drafts]
        logits, hidden = self._cached.feed(self._mx.array(fed))
        self._agreed, self._vocabulary = len(self.tokens), logits.shape[-1]
        accepted, seconds = 0, 0.0
        for token, logprobs in self._sampling.draws(logits[0, -len(drafts) - 1 :]):
            require_probability(token, logprobs)
            is_accepted = accepted < len(drafts) and accepts(token, drafts[accepted])
            self._show(hidden, first, len(self.tokens))
            self._add([drafts[accepted] if is_accepted else token])
            accepted += is_accepted
            self.counts.accepted += is_accepted
            self.counts.drafted += 1 if is_accepted else len(drafts) - accepted
            self._agreed = len(self.tokens) - (not is_accepted)
            if not is_accepted:
                self._drop_drafts()
            seconds += perf_counter() - began
            yield self.tokens[-1], logprobs, is_accepted
            if not is_accepted or len(self.tokens) == end:
                break
            began = perf_counter()
        self._scheduler.after_drafts(kinds, accepted, seconds)

    def _drop_drafts(self) -> None:
        self._cached.trim(max(self._cached.held - self._agreed, 0))
        self._quantize.apply(self._cached.layers)

    def _feed_known(self, tokens: Array) -> Array:
        first, inputs = self._cached.held, {}
        if self._embeddings is not None and self._is_in_embeddings():
            inputs["input_embeddings"] = self._embeddings[None, first : first + len(tokens)]
        logits, hidden = self._cached.feed(tokens, **inputs)
        self._agreed, self._vocabulary = self._cached.held, logits.shape[-1]
        self._show(hidden, first, self._cached.held)
        self._quantize.apply(self._cached.layers)
        return logits

    def _show(self, hidden: Array | None, first: int, stop: int) -> None:
        """`hidden` starts at token `first`. Tokens that are fed again are not shown again."""
        if hidden is not None and stop > self._shown:
            self._drafter.see(hidden[:, self._shown - first : stop - first])
            self._shown = stop

    def _add(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self._drafter.read(tokens)
