"""A model's logits over a prefill and some decoding, to compare with and without the patch."""

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

TOKENS = mx.array([list(b"A recurrent state cannot be cut back like a cache of keys.")])


def logits(model):
    """A prefill, a second piece of prompt, and then single tokens."""
    cache = make_prompt_cache(model)
    pieces = mx.split(TOKENS, [40, 55, 56, 57], axis=1)
    return np.concatenate([np.array(model(piece, cache=cache)) for piece in pieces], axis=1)
