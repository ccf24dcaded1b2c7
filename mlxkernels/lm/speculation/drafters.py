"""The three ways to draft the next tokens. A wrong draft costs time, and changes no result."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.speculation.cached_model import CachedModel

_MOST_UNREAD = 256  # tokens that a drafter lets pile up while it is not asked


class Drafter:
    """It is told every token of a row's prompt and answer, in order. This one makes no drafts."""

    # For each kind of draft, the chance that one is accepted, until something else has been seen.
    priors: Sequence[float] = (0.75, 0.65)
    step_cost = 0.3  # what a draft adds to a step, likewise
    layers: Sequence[Any] = ()  # of a prompt cache, from which it can resume

    def kinds(self, most: int) -> list[int]:
        """The kind of each draft that it could make now."""
        return []

    def read(self, tokens: Sequence[int]) -> None:
        """Gets the next tokens that are certain."""

    def propose(self, count: int, vocabulary: int) -> list[int]:
        raise NotImplementedError

    def run_target(self, model: Any) -> Callable[..., tuple[Array, Array | None]]:
        """The target as a function that gives its logits, and whatever `see` needs of it."""
        return lambda tokens, **inputs: (model(tokens, **inputs), None)

    def see(self, hidden: Array) -> None:
        """Gets the target's last hidden states, `[1, T, width]`, of tokens that are certain."""

    def catch_up(self) -> None:
        """Brings any cache of its own up to all but the last token."""

    def hold(self, length: int, was_interrupted: bool) -> None:
        """Makes its `layers` hold the first `length` tokens that were read."""

    def allow_recovery(self) -> None:
        """Lets it `hold` after an exception too."""


class Lookup(Drafter):
    """Proposes what followed the latest earlier place where the last tokens stood."""

    _LENGTHS = (2, 3, 5, 8)  # of a match, for each kind of draft
    priors = (0.2, 0.4, 0.65, 0.9)
    step_cost = 0.15

    def __init__(self, earlier: Sequence[int]) -> None:
        self._tokens: list[int] = []
        self._after: dict[int, int] = {}  # for the hash of some tokens, the place after them
        self._match: tuple[int, int] | None = None  # its length, and the place after it
        self.read(earlier)

    def read(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._tokens.append(token)
            end, self._match = len(self._tokens), None
            last = tuple(self._tokens[-self._LENGTHS[-1] :])
            for length in self._LENGTHS:
                key = hash(last[-length:])
                if (place := self._after.get(key, end)) < end:
                    self._match = length, place
                self._after[key] = end

    def kinds(self, most: int) -> list[int]:
        if self._match is None:
            return []
        lengths = range(self._match[0], self._match[0] + most)  # if all before it are accepted
        return [sum(least <= length for least in self._LENGTHS) - 1 for length in lengths]

    def propose(self, count: int, vocabulary: int) -> list[int]:
        """A passage that reaches the end of the text is repeated."""
        assert self._match is not None
        passage = self._tokens[self._match[1] : self._match[1] + count]
        return [min(token, vocabulary - 1) for token in (passage * count)[:count]]


class SecondModel(Drafter):
    """A smaller model with the same tokens, which decodes greedily."""

    def __init__(
        self, model: Any, layers: list[Any], quantize: Callable[[list[Any]], None]
    ) -> None:
        self._cached, self._quantize = CachedModel(model, layers), quantize
        self._tokens: list[int] = []
        self.layers, self._vocabulary = layers, vocabulary_of(model)

    def allow_recovery(self) -> None:
        self._cached.can_recover = True

    def kinds(self, most: int) -> list[int]:
        return _first_and_later(most)

    def read(self, tokens: Sequence[int]) -> None:
        """A target may have more tokens than its drafter, and MLX does not check an index."""
        if len(self._tokens) - self._cached.held > _MOST_UNREAD:
            self.catch_up()
        self._tokens += [min(token, self._vocabulary - 1) for token in tokens]

    def catch_up(self) -> None:
        if self._cached.held < len(self._tokens) - 1:
            self._feed_up_to(len(self._tokens) - 1)
            namespace("mlx").eval([layer.state for layer in self._cached.layers])

    def hold(self, length: int, was_interrupted: bool) -> None:
        if was_interrupted:
            self._cached.recover(length)
        if self._cached.held < length:
            self._feed_up_to(length)
        self._cached.async_eval()

    def propose(self, count: int, vocabulary: int) -> list[int]:
        """It takes all its drafts back at once. Those that are accepted come again as tokens."""
        mx, logits = namespace("mlx"), self._feed_up_to(len(self._tokens))
        drafts = [_greedy_token(logits, vocabulary)]
        if count > 1:
            self._cached.begin_drafts()
            for _ in range(count - 1):
                mx.async_eval(drafts[-1])
                drafts.append(_greedy_token(self._cached.feed(drafts[-1]), vocabulary))
            self._cached.trim(count - 1)
        return mx.concatenate(drafts).tolist()

    def _feed_up_to(self, length: int) -> Array:
        logits = self._cached.feed(namespace("mlx").array(self._tokens[self._cached.held : length]))
        self._quantize(self._cached.layers)
        return logits


class PredictionHead(Drafter):
    """An `MtpHead`. From a token's hidden state and the token after it, it guesses the next.

    `layers` may hold a `KVCache`, in which it stores the hidden states as keys and their tokens as
    values. That can be cut anywhere, and the head's own keys are quick to compute from it.
    """

    priors = (0.8, 0.6)
    step_cost = 0.2

    def __init__(self, head: Any, model: Any, layers: list[Any]) -> None:
        head.require_fit(model)
        self._head, self._model, self._cache = head, model, head.make_cache()
        self.layers = layers
        self._hidden: list[Array] = []
        self._tokens: list[int] = []  # from the one that the first hidden state belongs to
        self._paired = 0  # the tokens before those
        if layers and layers[0].offset:
            hidden, tokens = layers[0].keys_and_values()
            self._hidden, self._tokens = [hidden[0]], tokens[0, 0, :, 0].tolist()
        self._resumed = len(self._tokens)

    def kinds(self, most: int) -> list[int]:
        return _first_and_later(most)

    def run_target(self, model: Any) -> Callable[..., tuple[Array, Array | None]]:
        def run(tokens: Array, **inputs: Any) -> tuple[Array, Array]:
            hidden = model.model(tokens, **inputs)
            return self._head.logits(model, hidden), hidden

        return run

    def see(self, hidden: Array) -> None:
        self._hidden.append(hidden)

    def read(self, tokens: Sequence[int]) -> None:
        if len(self._tokens) > _MOST_UNREAD:
            self.catch_up()
        self._tokens += tokens

    def catch_up(self) -> None:
        if len(self._tokens) > 1:
            self._feed_pairs()
            namespace("mlx").eval([layer.state for layer in self._cache])

    def hold(self, length: int, was_interrupted: bool) -> None:
        stop = self._resumed + length
        self._store(stop)
        for layer in self.layers:
            layer.trim(max(layer.offset - stop, 0))

    def propose(self, count: int, vocabulary: int) -> list[int]:
        mx, hidden, drafts = namespace("mlx"), self._feed_pairs()[:, -1:], list[Array]()
        for _ in range(count):
            if drafts:
                hidden = self._head(self._model, drafts[-1][None], hidden, self._cache)
            drafts.append(_greedy_token(self._head.logits(self._model, hidden), vocabulary))
        for layer in self._cache:
            layer.trim(count - 1)
        return mx.concatenate(drafts).tolist()

    def _feed_pairs(self) -> Array:
        """Hidden states that no token follows yet are kept."""
        mx, count = namespace("mlx"), len(self._tokens) - 1
        self._store(self._paired + count)
        self._paired += count
        hidden, tokens = mx.concatenate(self._hidden, axis=1), mx.array([self._tokens[1:]])
        self._hidden = [hidden[:, count:]] if hidden.shape[1] > count else []
        self._tokens = self._tokens[-1:]
        return self._head(self._model, tokens, hidden[:, :count], self._cache)

    def _store(self, stop: int) -> None:
        """Brings `layers` up to so many tokens."""
        mx = namespace("mlx")
        for layer in self.layers:
            if layer.offset < stop:
                new = slice(layer.offset - self._paired, stop - self._paired)
                hidden = mx.concatenate(self._hidden, axis=1)[None, :, new]
                layer.update_and_fetch(hidden, mx.array(self._tokens[new]).reshape(1, 1, -1, 1))
                mx.async_eval(layer.state)


def _first_and_later(count: int) -> list[int]:
    """A model's first draft follows a certain token, and is a kind by itself."""
    return [min(depth, 1) for depth in range(count)]


def vocabulary_of(model: Any) -> int:
    """The number of a model's logits. Families name it differently, so one call finds it."""
    cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)
    return model(namespace("mlx").array([[0]]), cache=cache).shape[-1]


def _greedy_token(logits: Array, vocabulary: int) -> Array:
    """`[1]`. A drafter's vocabulary may be padded further than its target's."""
    greedy = importlib.import_module("mlx_lm.sample_utils").greedy_sampler
    return greedy(logits[:, -1, :vocabulary])
