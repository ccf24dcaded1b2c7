"""`mk.patch()` on mlx-lm's own models."""

import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta as stock
from mlx_lm.models import olmo_hybrid
from mlx_lm.models.cache import make_prompt_cache

import mlxkernels as mk
from tests import models
from tests.oracle import relative_rms

TOKENS = mx.array([list(b"A recurrent state cannot be cut back like a cache of keys.")])


def functions():
    return stock.gated_delta_ops, stock.gated_delta_kernel


def logits(model):
    """A prefill, a second piece of prompt, and then single tokens."""
    cache = make_prompt_cache(model)
    pieces = mx.split(TOKENS, [40, 55, 56, 57], axis=1)
    return np.concatenate([np.array(model(piece, cache=cache)) for piece in pieces], axis=1)


@pytest.mark.parametrize("name", models.CONFIGS)
def test_a_model_built_before_gives_stock_logits(name, calls):
    model = models.build(name)
    expected = logits(model)
    assert not calls
    with mk.patch() as patch:
        assert name in patch.models
        assert relative_rms(logits(model), expected) < 1e-5
    assert [call.inputs.q.shape[1] for call in calls[:2]] == [40, 15]
    calls.clear()
    assert relative_rms(logits(model), expected) < 1e-5
    assert not calls


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
@pytest.mark.parametrize("backend", ["mlx", "metal-sim"])
def test_a_model_built_after_runs_on_any_backend(name, backend, calls, monkeypatch):
    expected = logits(models.build(name))
    monkeypatch.setenv("MLXKERNELS_BACKEND", backend)
    with mk.patch():
        assert relative_rms(logits(models.build(name)), expected) < 1e-5
    assert len(calls) == 5


def test_a_bfloat16_model():
    model = models.build("qwen3_5")
    model.set_dtype(mx.bfloat16)
    expected = model(TOKENS)
    with mk.patch():
        got = model(TOKENS)
    assert got.dtype == mx.bfloat16
    assert relative_rms(got.astype(mx.float32), expected.astype(mx.float32)) < 1e-2


def test_a_mask_reaches_the_kernel():
    layer = models.build("qwen3_5").layers[0].linear_attn
    x = mx.random.normal((1, 12, 32))
    with mk.patch():
        padded = layer(x, mask=mx.arange(12)[None] >= 4)
    assert not padded[:, :4].any()
    assert relative_rms(padded[:, 4:], layer(x[:, 4:])) < 1e-5


def test_patches_nest_and_undo_in_any_order():
    originals = functions()
    first, second = mk.patch(), mk.patch()
    assert "gated_delta_ops and gated_delta_kernel" in str(first)
    first.undo()
    first.undo()
    assert functions() != originals
    assert (first.models, "undone" in str(first)) == ((), True)
    second.undo()
    assert functions() == originals


def transposing(q, k, v, g, beta, state=None, mask=None, original=stock.gated_delta_ops):
    return original(q, k, v, g, beta, state.swapaxes(-1, -2), mask)


def logarithmic(original):
    return lambda q, k, v, g, beta, state=None, mask=None: original(q, k, v, mx.exp(g), beta, state)


@pytest.mark.parametrize(
    ("module", "name", "value", "cause"),
    [
        (stock, "gated_delta_kernel", None, "has no function gated_delta_kernel"),
        (stock, "gated_delta_ops", transposing, r"takes \(.*mask, original\)"),
        (stock, "gated_delta_ops", logarithmic(stock.gated_delta_ops), "computes something else"),
        (stock, "gated_delta_update", lambda *a: mx.fast.gated_delta_update(*a), "no longer calls"),
        (olmo_hybrid, "gated_delta_update", lambda: None, "olmo_hybrid no longer uses"),
    ],
)
def test_changed_call_sites_are_left_alone(monkeypatch, module, name, value, cause):
    monkeypatch.setattr(module, name, value)
    before = functions()
    with pytest.warns(mk.FallbackWarning, match=f"is left alone: .*{cause}"):
        patch = mk.patch()
    assert functions() == before
    assert (patch.models, "left alone" in str(patch)) == ((), True)


def test_without_mlx_lm(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    with pytest.raises(ImportError, match="The `lm` extra installs it"):
        mk.patch()
