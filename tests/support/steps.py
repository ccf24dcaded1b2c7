"""Decoding beside stock, for the tests of the recorded step."""

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

import mlxkernels as mk
from mlxkernels.lm.step import recordings
from tests.support.oracle import relative_rms

PROMPT = list(b"a prompt..")


def replays(model):
    return recordings.of(model).replays


def refusals(model):
    return set(recordings.of(model).refusals.values())


def logits(model, tokens, cache):
    return np.array(model(mx.array(tokens), cache=cache).astype(mx.float32))


def prefilled(model, prompt=PROMPT, cache=None):
    cache = make_prompt_cache(model) if cache is None else cache
    logits(model, [prompt], cache)
    return cache


def decode(model, cache, steps, rows=1, tokens=1):
    """The logits of some steps, on tokens that depend on nothing but the sizes."""
    fed = np.random.default_rng(0).integers(0, 256, (steps, rows, tokens))
    return np.concatenate([logits(model, step, cache) for step in fed], axis=1)


def merged(caches):
    """One batch of several prompt caches, as mlx-lm's server makes it."""
    return [layers[0].merge(list(layers)) for layers in zip(*caches, strict=True)]


def check(model, run, fewest_replays, tolerance=1e-4):
    """`run` gives under the patch what it gives in stock, and is replayed."""
    expected = run()
    with mk.patch():
        found = run()
        assert not refusals(model)
        assert replays(model) >= fewest_replays
    assert relative_rms(found, expected) < tolerance
