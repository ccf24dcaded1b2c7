"""Quantized and paged caches inside mlx-lm's models."""

import types

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import batch_generate, generate_step
from mlx_lm.models import cache as stock

import mlxkernels as mk
from tests.support import models
from tests.support.oracle import relative_rms
from tests.support.running import TEXT, feed


def logprobs(model, prompt, steps=4, **options):
    tokens, rows = zip(
        *generate_step(mx.array(prompt), model, max_tokens=steps, **options), strict=True
    )
    return list(tokens), np.array(rows)


@pytest.mark.parametrize(
    ("bits", "backend"), [(4, "jax"), (8, "jax"), (4, "mlx"), (4, "metal-sim"), (2, "jax")]
)
def test_kv_bits_uses_our_attention(calls, monkeypatch, bits, backend):
    monkeypatch.setenv("MLXKERNELS_BACKEND", backend)
    model = models.build("qwen3_5")
    options = {
        "kv_bits": bits,
        "kv_group_size": 32,
        "quantized_kv_start": 0,
        "prefill_step_size": 16,
    }
    expected = logprobs(model, TEXT[:40], **options)[1]
    with mk.patch(dense=False):  # or else the attention of ordinary caches would be ours too
        np.testing.assert_allclose(logprobs(model, TEXT[:40], **options)[1], expected, atol=2e-3)
    assert any(call.op == "attention" for call in calls) == (bits != 2)


@pytest.mark.parametrize("name", ["qwen3_5", "falcon_h1"])
def test_a_paged_cache_gives_stock_logits_and_rolls_back(name):
    model, rows = models.build(name), [TEXT[:30], TEXT[50:80]]
    with mk.patch():
        cache = mk.lm.paged_cache(model, format="float16", page_size=8)
        got = feed(model, cache, *rows)
        mk.lm.rollback(cache, [1, 9])
        again = feed(model, cache, rows[0][29:], rows[1][21:22])
    expected = feed(model, None, *rows)
    assert relative_rms(got, expected) < 1e-3
    assert relative_rms(again[:, 0], expected[[0, 1], [29, 21]]) < 1e-3


@pytest.mark.parametrize("format", ["int4", "bfloat16"])
def test_batch_generate_runs_quantized(format):
    model, prompts = models.build("qwen3_5"), [TEXT[:1], TEXT[10:13], TEXT[100:150], TEXT[200:208]]
    tokenizer = types.SimpleNamespace(eos_token_ids=[], decode=str)
    options = {"return_token_ids": True, "return_logprobs": True, "return_prompt_caches": True}
    options |= {"prefill_step_size": 16, "prefill_batch_size": 3, "max_tokens": [3, 5, 4, 2]}
    with mk.patch():
        caches = [mk.lm.paged_cache(model, format=format, page_size=4) for _ in prompts]
        feed(model, caches[2], prompts[2][:5])
        batch = batch_generate(
            model, tokenizer, [*prompts[:2], prompts[2][5:], prompts[3]], caches, **options
        )
        for prompt, tokens, got, cache in zip(
            prompts, batch.token_ids, batch.logprobs, batch.caches, strict=True
        ):
            solo, rows = logprobs(
                model, prompt, len(tokens), prompt_cache=mk.lm.paged_cache(model, format=format)
            )
            assert tokens == solo
            np.testing.assert_allclose(got, rows[range(len(solo)), solo], atol=2e-3)
            assert cache[1].offset == len(prompt) + len(tokens)


def test_what_a_paged_cache_cannot_do(tmp_path):
    model, latent = models.build("qwen3_5"), models.build("kimi_linear")
    with pytest.raises(mk.UnsupportedError, match=r"only under mk\.patch"):
        feed(model, mk.lm.paged_cache(model), TEXT[:3])
    with mk.patch(), pytest.raises(mk.UnsupportedError, match="paged_cache"):
        feed(latent, mk.lm.paged_cache(latent), TEXT[:3])
    with pytest.raises(ValueError, match="a paged cache cannot be saved"):
        stock.save_prompt_cache(str(tmp_path / "cache.safetensors"), mk.lm.paged_cache(model))


def test_a_format_that_does_not_fit_the_head_is_refused_at_once(patch):
    model = models.build("llama", head_dim=24)
    mk.lm.paged_cache(model)
    with pytest.raises(ValueError, match="divides head_dim=24"):
        mk.lm.paged_cache(model, format="int4")


@pytest.mark.parametrize("name", ["plamo2", "gemma4_text", "gpt_oss"])
@pytest.mark.parametrize("dense", [True, False])
def test_a_model_that_goes_round_our_attention_is_refused(name, dense):
    model = models.build(name, **({"num_hidden_layers": 4} if name == "plamo2" else {}))
    with mk.patch(dense=dense), pytest.raises(mk.UnsupportedError, match="paged_cache"):
        mk.lm.paged_cache(model)


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2"])
@pytest.mark.parametrize(("window", "paged"), [(16, False), (0, False), (16, True)])
def test_a_row_that_is_taken_out_of_a_batch_lets_the_others_go(name, window, paged):
    model = models.build(name)
    with mk.patch(rollback_window=window):
        make = mk.lm.paged_cache if paged else stock.make_prompt_cache
        mk.device.empty_cache()
        before = mx.get_active_memory()
        rows = [make(model) for _ in range(40)]
        batch = [layers[0].merge(layers) for layers in zip(*rows, strict=True)]
        feed(model, batch, *[TEXT[:50]] * 40)
        row = [layer.extract(3) for layer in batch]
        del batch, rows
        mx.eval([layer.state for layer in row])
        mk.device.synchronize()
        mk.device.empty_cache()
        assert mx.get_active_memory() - before < 2 * sum(layer.nbytes for layer in row) + 2**16
