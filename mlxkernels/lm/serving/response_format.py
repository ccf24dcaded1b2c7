"""Holds a reply to a JSON schema. llguidance says which tokens may come next."""

import importlib
import json
import math
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, namespace

_VOCABULARY = "_mlxkernels_vocabulary"  # an attribute of a tokenizer
# With free white space, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# If llguidance forced a constant's tokens, it would fail on one that holds a marker like <think>.
_OPENING = '%llguidance {"no_forcing": true}\nstart: %json '
_LONGEST_MARKER = 16  # in tokens


class Constraint:
    """A logits processor for one reply. It must be called once for each token, in order.

    A reply that `is_thinking` is free until its thoughts end, but cannot end before they do.

    Raises:
        ValueError: llguidance cannot take the schema.
    """

    def __init__(self, tokenizer: Any, schema: dict[str, Any], is_thinking: bool) -> None:
        matchers = importlib.import_module("llguidance").LLMatcher
        grammar = _OPENING + json.dumps({"x-guidance": _LAYOUT} | schema)
        self._matcher = matchers(_vocabulary_of(tokenizer), grammar, log_level=0)
        self._tokenizer, self._ends = tokenizer, list(tokenizer.eos_token_ids)
        self.is_thinking, self._thoughts = is_thinking, list[int]()
        self._has_begun = self._has_ended = False
        self._require_no_error()

    def __call__(self, tokens: Array, logits: Array) -> Array:
        if self._has_begun:
            self._read(tokens[-1].item())
        self._has_begun = True
        if self._has_ended:  # a loop may start on one more token before it has read the last
            return logits
        mx, size = namespace("mlx"), logits.shape[-1]
        if self.is_thinking:
            allowed = np.ones(size, bool)
        else:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
            self._require_no_error()
        allowed[self._ends] = not self.is_thinking and self._matcher.is_accepting()
        masked: Array = mx.where(mx.array(allowed), logits, -math.inf)
        return masked

    def _read(self, token: int) -> None:
        if token in self._ends or self._has_ended:
            self._has_ended = True
        elif self.is_thinking:
            self._thoughts = [*self._thoughts[-_LONGEST_MARKER:], token]
            self.is_thinking = self._tokenizer.think_end not in self._tokenizer.decode(
                self._thoughts
            )
        else:
            self._matcher.consume_token(token)

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise ValueError(f"response_format has a schema that cannot be enforced: {cause}")


def _vocabulary_of(tokenizer: Any) -> Any:
    """It takes about a second to build."""
    if _VOCABULARY not in vars(tokenizer):
        if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.eos_token_ids:
            raise ValueError("response_format needs a tokenizer.json with an end-of-text token.")
        vars(tokenizer)[_VOCABULARY] = importlib.import_module("llguidance").LLTokenizer(
            tokenizer.backend_tokenizer.to_str(), eos_token=list(tokenizer.eos_token_ids)
        )
    return vars(tokenizer)[_VOCABULARY]
