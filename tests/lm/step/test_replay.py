"""A replayed step gives stock's logits, for every kind of model, cache and call."""

import gc
import sys
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache, make_prompt_cache, trim_prompt_cache

import mlxkernels as mk
from mlxkernels.lm.step import recordings
from tests.support import models, steps
from tests.support.oracle import relative_rms

pytestmark = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="steps are recorded on a CPU")

QUICK = ["llama", "qwen3_5", "qwen3_next", "mamba2", "gemma3_text"]
EVERY = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.libraries)
    for name in [*models.FAMILIES, *models.OTHERS]
]
two_kinds = pytest.mark.parametrize("name", ["llama", "qwen3_5"])


@pytest.mark.parametrize("name", EVERY)
def test_a_model_is_recorded(name):
    model = models.build(name)
    steps.check(model, lambda: steps.decode(model, steps.prefilled(model), 24), 12)


@two_kinds
@pytest.mark.parametrize("tokens", [2, 8])
def test_so_is_a_step_of_several_tokens(name, tokens):
    model = models.build(name)
    steps.check(model, lambda: steps.decode(model, steps.prefilled(model), 10, tokens=tokens), 5)


@two_kinds
@pytest.mark.parametrize("tokens", [1, 3])
def test_so_is_a_batch_of_prompts_of_different_lengths(name, tokens):
    model = models.build(name)

    def run():
        caches = [steps.prefilled(model, steps.PROMPT * count) for count in (1, 3, 2)]
        return steps.decode(model, steps.merged(caches), 12, rows=3, tokens=tokens)

    steps.check(model, run, 6)


@two_kinds
def test_one_recording_serves_a_cache_that_grows(name):
    model = models.build(name)
    prompt = (steps.PROMPT * 25)[:244]
    steps.check(model, lambda: steps.decode(model, steps.prefilled(model, prompt), 24), 20)


@two_kinds
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_cache_is_recorded(name, bits):
    model = models.build(name)

    def run():
        cache = steps.prefilled(model)
        cache = [x.to_quantized(32, bits) if type(x) is KVCache else x for x in cache]
        return steps.decode(model, cache, 12)

    steps.check(model, run, 8, tolerance=2e-3)


@two_kinds
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("form", "tolerance"), [("int8", 2e-2), ("int4", 0.2)])
def test_a_paged_cache_is_recorded(name, rows, form, tolerance, monkeypatch):
    model = models.build(name)

    def run(new_cache):
        prompts = [steps.PROMPT * (6 - 4 * row) for row in range(rows)]
        caches = [steps.prefilled(model, prompt, new_cache()) for prompt in prompts]
        return steps.decode(model, steps.merged(caches) if rows > 1 else caches[0], 16, rows)

    stock = run(lambda: make_prompt_cache(model))
    with mk.patch():
        found = run(lambda: mk.lm.paged_cache(model, format=form))
        assert steps.replays(model) >= 8
        recordings.forget_all()
        monkeypatch.setattr(recordings.of(model), "_patience", 100)
        unrecorded = run(lambda: mk.lm.paged_cache(model, format=form))
    assert relative_rms(found, stock) < tolerance
    assert relative_rms(found, unrecorded) < tolerance / 50


@two_kinds
def test_a_model_of_four_bits_in_bfloat16_is_recorded(name):
    model = models.build(name, hidden_size=64, intermediate_size=64)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, group_size=32)
    steps.check(model, lambda: steps.decode(model, steps.prefilled(model), 12), 8, tolerance=3e-2)


@two_kinds
def test_generation_gives_stocks_tokens(name):
    model = models.build(name)

    def run():
        drawn = generate_step(mx.array(steps.PROMPT), model, max_tokens=20)
        return np.stack([np.array(logprobs) for _, logprobs in drawn])

    steps.check(model, run, 15)


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2"])
def test_replayed_drafts_can_be_taken_back(name):
    model, fed = models.build(name), np.random.default_rng(1).integers(0, 256, (40, 4))
    kept = [1 + step % 4 for step in range(len(fed))]
    cache = steps.prefilled(model)
    expected = [steps.logits(model, fed[i : i + 1, :n], cache) for i, n in enumerate(kept)]
    with mk.patch():
        cache = steps.prefilled(model)
        for row, count, wanted in zip(fed, kept, expected, strict=True):
            found = steps.logits(model, row[None], cache)
            assert relative_rms(found[:, :count], wanted) < 1e-4
            assert trim_prompt_cache(cache, 4 - count) == 4 - count
        assert steps.replays(model) >= 30


@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama", {}), ("qwen3_5", {}), ("qwen3_5", {"num_experts": 4, "num_experts_per_tok": 2})],
    ids=["llama", "qwen3_5", "experts"],
)
def test_a_warm_token_makes_few_python_calls(name, changes):
    sizes = {"num_hidden_layers": 24, "full_attention_interval": 4}
    model = models.build(name, **sizes, **changes, shared_expert_intermediate_size=32)
    counts, token = [], mx.array([[1]], mx.int64)

    def count(frame, event, argument):
        counts[-1] += event == "call"

    with mk.patch():
        cache = steps.prefilled(model)
        steps.decode(model, cache, 6)
        for _ in range(32):
            counts.append(0)
            sys.setprofile(count)
            model(token, cache=cache)
            sys.setprofile(None)
    assert np.mean(counts) <= 150, counts


def test_the_recordings_of_a_model_are_bounded(monkeypatch):
    monkeypatch.setattr(recordings, "MOST_RECORDINGS", 2)
    model = models.build("llama")
    with mk.patch():
        cache = steps.prefilled(model)
        for tokens in range(1, 5):
            steps.decode(model, cache, 4, tokens=tokens)
        assert steps.replays(model) == 4
        assert len(recordings.of(model)) == 2


@two_kinds
def test_the_recordings_die_with_their_model(name):
    with mk.patch():
        gc.collect()
        model = models.build(name, vocab_size=2**16)
        steps.decode(model, steps.prefilled(model), 6)
        assert steps.replays(model)
        held, remains = mx.get_active_memory(), weakref.ref(recordings.of(model))
        del model
        gc.collect()
        mx.synchronize()
        assert remains() is None
        assert held - mx.get_active_memory() >= 2 * 2**16 * 32 * 4


def test_decoding_holds_three_copies_of_the_states_at_most(request):
    """They are the present ones, and those at the start of the rollback log's two segments."""
    model = models.build("qwen3_5", linear_key_head_dim=256, linear_value_head_dim=256)
    mx.eval(model.parameters())
    with mk.patch(rollback_window=2):
        gc.collect()
        request.addfinalizer(gc.enable)
        gc.disable()
        before, cache = mx.get_active_memory(), steps.prefilled(model)
        steps.decode(model, cache, 4)
        mx.reset_peak_memory()
        steps.decode(model, cache, 8)
        assert steps.replays(model) >= 8
    states = sum(layer[1].nbytes for layer in cache if not isinstance(layer, KVCache))
    assert mx.get_peak_memory() - before < 3.7 * states
