"""The paged cache in a pretrained model, which is downloaded."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache

import mlxkernels as mk
from tests.support import pretrained
from tests.support.oracle import relative_rms
from tests.support.running import feed

pytestmark = pytest.mark.full


class Rounding(KVCache):
    def update_and_fetch(self, keys, values):
        return super().update_and_fetch(
            *(x.astype(mx.bfloat16).astype(x.dtype) for x in (keys, values))
        )


def test_the_bfloat16_cache_gives_stock_logits_within_rounding():
    model, tokens = pretrained.model_and_tokens()

    def logits(cache):
        return np.concatenate(
            [feed(model, cache, x) for x in (tokens[:70], tokens[70:71], tokens[71:72])], 1
        )

    exact, rounded = (logits([kind() for _ in model.layers]) for kind in (KVCache, Rounding))
    with mk.patch():
        ours = logits(mk.lm.paged_cache(model))
    print(
        f"ours {relative_rms(ours, exact):.2e}, stock, rounded {relative_rms(rounded, exact):.2e}"
    )
    assert relative_rms(ours, exact) < 1.5 * relative_rms(rounded, exact) < 2e-2


def test_perplexity():
    found = dict(pretrained.perplexities(windows=2, length=512))
    assert found["int8"] == pytest.approx(found["bfloat16"], rel=0.01)
    assert found["int4"] <= found["mlx-lm, 4 bits"]
