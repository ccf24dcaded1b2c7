"""Feeding models, and the truth to compare with: the same tokens, alone and with no cache."""

import pydoc_data.topics

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from tests.support import models
from tests.support.oracle import relative_rms

TEXT = list(pydoc_data.topics.topics["types"].encode("ascii", "ignore"))
MAIN = ["qwen3_5", "kimi_linear", "mamba", "nemotron_h"]
every_family = pytest.mark.parametrize("name", models.FAMILIES)


def feed(model, cache, *rows):
    return np.array(model(mx.array(rows), cache=cache))


def filled(model, *pieces):
    cache = make_prompt_cache(model)
    for piece in pieces:
        feed(model, cache, piece)
    return cache


def assert_holds(model, cache, *rows, more=tuple(b"so"), tolerance=1e-5):
    """Each row of the cache goes on as if it had seen just these tokens. It then has `more` too."""
    for got, row in zip(feed(model, cache, *[more] * len(rows)), rows, strict=True):
        assert relative_rms(got, feed(model, None, [*row, *more])[0, -len(more) :]) < tolerance


def ops_in(calls):
    assert {call.variant for call in calls} <= {"native"}
    return {call.op for call in calls}
