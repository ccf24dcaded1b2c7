"""One sequence of the loop: its tokens, its cache, its drafter and its sampler.

Every token is drawn from the target's own distribution, one after another, exactly as in plain
decoding. A draft is accepted if it is the token that was drawn, and only then are the logits that
follow it used. So the drafter can change the speed, and nothing else.
"""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.serving.nan_logits import require_probability
from mlxkernels.lm.speculation.cached_model import CachedModel
from mlxkernels.lm.speculation.decoder import Decoder
from mlxkernels.lm.speculation.sampling import Draw, Sampling
from mlxkernels.lm.speculation.scheduler import MOST_DRAFTS, Acceptance

# A token, the log-probabilities from which it was drawn, and whether a draft had guessed it.
Step: TypeAlias = tuple[int, Array, bool]

MOST_FIXED_DRAFTS = 4096
_MOST_REPLAYED = 8  # tokens that a cache may lag behind, before a plain step brings it up

_log = logging.getLogger("mlxkernels")


@dataclass
class DraftCounts:
    drafted: int = 0
    accepted: int = 0

    def __str__(self) -> str:
        share = f" ({self.accepted / self.drafted:.0%})" if self.drafted else ""
        return f"{self.accepted} of {self.drafted} drafts were accepted{share}"

    def report(self) -> None:
        total.drafted += self.drafted
        total.accepted += self.accepted
        _log.info("%s", self)


total = DraftCounts()  # of all answers in this process


def accepts(drawn: int, draft: int) -> bool:
    return drawn == draft


class Row:
    """Its positions count from the start of `prompt`, which follows the tokens in `earlier`.

    `cache` holds the model's layers and the drafter's. `fixed` is the number of drafts in a step,
    or None to adapt it. `embeddings` stand for the prompt's tokens.
    """

    def __init__(
        self,
        decoder: Decoder,
        cache: tuple[list[Any], list[Any]],
        earlier: Sequence[int],
        prompt: list[int],
        sampling: Sampling,
        fixed: int | None = None,
        embeddings: Array | None = None,
    ) -> None:
        self._mx, self._quantizer = namespace("mlx"), decoder.quantizer
        self.drafter = decoder.drafter(cache[1], earlier)
        self.cached = CachedModel(self.drafter.run_target(decoder.model), cache[0])
        self.acceptance, self.counts = Acceptance(self.drafter.priors), DraftCounts()
        self.sampling, self.fixed = sampling, fixed
        self._prompt, self._embeddings = prompt, embeddings
        self.tokens: list[int] = []  # of the prompt, and those that have been drawn
        self.end: float = math.inf  # the number of them at which it stops
        self.agreed = 0  # how many of the tokens in the cache are known to be right
        self.ahead: Draw | Exception | None = None  # from a step that has been started
        self.error: Exception | None = None
        self._vocabulary = 0  # until the first logits
        self._shown = 0  # how many hidden states the drafter has seen
        self._quantized_at = self._quantizer.room(cache[0])
        sampling.read(self._mx.array(prompt))

    @property
    def layers(self) -> list[Any]:
        """The model's and the drafter's, while it is in no batch with others."""
        return [*self.cached.layers, *self.drafter.layers]

    @property
    def has_ended(self) -> bool:
        return self.error is not None or len(self.tokens) >= self.end

    @property
    def unread(self) -> list[int]:
        """The tokens that its cache lacks."""
        return self.tokens[self.cached.held :]

    @property
    def must_quantize(self) -> bool:
        return self.cached.held >= max(self._quantized_at, 1)

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its caller's processors and its drafter may raise anything
            self.error = error

    def prefill(self, stop: int, may_quantize: bool = True) -> None:
        """Runs the prompt up to `stop`, which lies before its last token."""
        self._add(self._prompt[len(self.tokens) : stop])
        self._feed_unread()
        if may_quantize:
            self.quantize()
        self.drafter.hold(stop, was_interrupted=False)
        self.drafter.catch_up()
        self._mx.eval([layer.state for layer in self.layers])
        self._mx.clear_cache()

    def begin_answer(self, max_tokens: float) -> None:
        self._add(self._prompt[-1:])
        self.end = len(self.tokens) + max_tokens

    def finish(self, length: int, was_interrupted: bool = False) -> None:
        """Makes its caches hold the first `length` tokens, and no other.

        An exception may have come at any point of a step, even between two layers.
        """
        del self.tokens[length:]
        if was_interrupted:
            self.cached.recover(length)
        else:
            self.cached.trim(max(self.cached.held - self.agreed, 0))
        if self.unread:
            self.quantize()
            self._feed_unread()
        self.quantize()
        self.drafter.hold(length, was_interrupted)
        self.cached.async_eval()

    def quantize(self) -> None:
        if self.must_quantize:
            self._quantizer.apply(self.cached.layers)
            self._quantized_at = self.cached.held + self._quantizer.room(self.cached.layers)

    def draft_kinds(self, room: float) -> list[int]:
        """Those of the drafts that it could make, if its cache takes `room` tokens in one step."""
        behind = max(len(self.tokens) - self.cached.held, 1)
        most = min(
            MOST_DRAFTS if self.fixed is None else self.fixed,
            self.end - len(self.tokens) - (self.fixed is None),
            # Each token must meet the cache that it would meet in plain decoding.
            min(room, self._quantized_at - self.cached.held) - behind,
        )
        if most < 1 or behind > _MOST_REPLAYED or not self._vocabulary or self.inputs_for(1):
            return []
        return self.drafter.kinds(int(most))

    def propose(self, count: int) -> list[int]:
        with self.failing_alone():
            return self.drafter.propose(count, self._vocabulary) if count else []
        return []

    def inputs_for(self, count: int) -> dict[str, Array]:
        """What the model takes besides the next `count` tokens."""
        first = self.cached.held
        if self._embeddings is None or first >= len(self._embeddings):
            return {}
        return {"input_embeddings": self._embeddings[None, first : first + count]}

    def after_certain_tokens(self, logits: Array, hidden: Array | None) -> None:
        """The model has been fed tokens that are no drafts. `hidden` is `[1, T, width]`."""
        self.agreed, self._vocabulary = self.cached.held, logits.shape[-1]
        self._show(hidden)

    def take(self, draw: Draw | Exception) -> Step:
        """Waits for the token of a plain step."""
        if isinstance(draw, Exception):
            raise draw
        (token,) = draw.token.tolist()
        require_probability(token, draw.logprobs)
        self._add([token])
        self.acceptance.note([], 0)
        return token, draw.logprobs, False

    def verify(
        self, kinds: list[int], drafts: list[int], logits: Array, hidden: Array | None
    ) -> Iterator[Step]:
        """The tokens of a step with drafts. `logits` start at its last certain token."""
        self.agreed, accepted = len(self.tokens), 0
        self._show(hidden)
        for token, logprobs in self.sampling.draws(logits[: len(drafts) + 1]):
            require_probability(token, logprobs)
            is_accepted = accepted < len(drafts) and accepts(token, drafts[accepted])
            self._add([drafts[accepted] if is_accepted else token])
            accepted += is_accepted
            self.counts.accepted += is_accepted
            self.counts.drafted += 1 if is_accepted else len(drafts) - accepted
            self.agreed = len(self.tokens) - (not is_accepted)
            self._show(hidden)
            yield self.tokens[-1], logprobs, is_accepted
            if not is_accepted or self.has_ended:
                break
        self.acceptance.note(kinds, accepted)

    def _feed_unread(self) -> None:
        tokens = self._mx.array(self.unread, self._mx.uint32)
        inputs = self.inputs_for(len(tokens))
        self.after_certain_tokens(*self.cached.feed(tokens, has_drafts=False, **inputs))

    def _show(self, hidden: Array | None) -> None:
        """Of the latest call's hidden states, the drafter gets each that is agreed on, once."""
        if hidden is not None and self.agreed > self._shown:
            first = self.cached.held - hidden.shape[1]
            self.drafter.see(hidden[:, self._shown - first : self.agreed - first])
            self._shown = self.agreed

    def _add(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.drafter.read(tokens)
