"""Stops generation at logits that hold a NaN. mlx-lm would go on with meaningless tokens."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from mlxkernels.core.arrays import dtype_name
from mlxkernels.lm.patching import patch_targets
from mlxkernels.lm.serving import generating_thread


class NanLogits(FloatingPointError):
    def __init__(self) -> None:
        super().__init__(
            "the model's logits hold a NaN. Its weights or its adapter may be damaged, or its "
            "activations too large for float16."
        )


def require_probability(token: int, logprobs: Any) -> None:
    """One NaN among the logits spoils all of these. Indexing them would wait for the next token."""
    drawn = memoryview(logprobs)[token : token + 1].tobytes()
    if math.isnan(np.frombuffer(drawn, dtype_name(logprobs))[0]):
        raise NanLogits()


def checked_steps(steps: Iterator[tuple[int, Any]]) -> Generator[tuple[int, Any], None, None]:
    for token, logprobs in steps:
        require_probability(token, logprobs)
        yield token, logprobs


def _next_generated(stock: Callable[[Any], list[Any]], generator: Any) -> list[Any]:
    responses = stock(generator)
    for response in responses:
        require_probability(response.token, response.logprobs)
    return responses


def _next(stock: Callable[[Any], Any], generator: Any) -> Any:
    """The server checks each response in the thread of its request."""
    prompts, responses = stock(generator)
    for response in responses if generating_thread.owner.get() is None else ():
        require_probability(response.token, response.logprobs)
    return prompts, responses


def find() -> patch_targets.Site:
    generator = patch_targets.class_in(patch_targets.module("generate"), "BatchGenerator")
    changes = patch_targets.in_place(generator, "next_generated", _next_generated)
    changes += patch_targets.in_place(generator, "next", _next)
    return patch_targets.Site("a batch draws no token from a NaN", changes)
