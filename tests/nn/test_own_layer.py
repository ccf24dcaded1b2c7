"""The manual's layer, and others on `mk.nn.Recurrent`, beside the same tokens without a cache."""

import contextlib
import copy
import io
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm import batch_generate
from mlx_lm.models.cache import ArraysCache, LRUPromptCache, load_prompt_cache, save_prompt_cache

import mlxkernels as mk
from mlxkernels.lm.patching.flags import Default
from mlxkernels.lm.serving.server_caches import quantizer_for
from mlxkernels.runtime import plans
from tests.support.oracle import relative_rms
from tests.support.running import TEXT, assert_holds, feed

TOKENIZER = SimpleNamespace(eos_token_ids=[], decode=bytes)


@pytest.fixture(scope="module")
def manual():
    """The names that the manual's example defines."""
    page = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    names = {"mx": mx, "mk": mk}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(re.search(r"## Your own layer.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    return SimpleNamespace(**names)


@pytest.fixture
def model(manual):
    """Its keys are in float16, so that no rounding decides a token."""
    mx.random.seed(0)
    model = manual.Model()
    memory, attention = model.layers
    options = {"format": "float16", "page_size": 8}
    model.make_cache = lambda: [memory.make_cache(), attention.make_cache(**options)]
    return model


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model(mx.array([tokens]))[0, -1].argmax().item())
    return tokens[len(prompt) :]


def test_the_manuals_layer_speculates_and_reuses_a_prefix(patch, manual, model):
    assert manual.reused == len(manual.text)
    prefixes, prompt = mk.lm.PrefixCache(model), [*TEXT[:100], 7]
    prefixes.prefill(TEXT[:200])
    cache, reused = prefixes.prefill(prompt)
    draft = copy.deepcopy(model)
    draft.head.weight += 0.03 * mx.random.normal(draft.head.weight.shape)
    options = {"draft": draft, "num_draft_tokens": 3, "max_tokens": 16}
    steps = list(mk.lm.speculate([7], model, prompt_cache=cache, **options))
    assert reused >= 64
    assert [token for token, _, _ in steps] == greedy(model, prompt, 16)
    assert 0 < sum(from_draft for _, _, from_draft in steps) < 12
    assert re.search(r"Memory x 1: partly ours.*\n.*gated_delta_update", patch.report(model))


def test_the_report_leaves_out_an_embedding_that_is_no_head(patch, model):
    outer = nn.Module()
    outer.inner = model
    assert "Embedding" not in patch.report(model) + patch.report(outer)


def test_the_head_of_a_vision_tower_does_not_hide_a_tied_embedding(patch):
    model = nn.Module()
    model.embed, model.vision = nn.Embedding(64, 32), nn.Module()
    model.vision.head = nn.Linear(32, 32)
    assert "Embedding x 1" in patch.report(model)


def test_the_servers_pages_keep_the_models_group_size(patch, model):
    memory, attention = model.layers
    model.make_cache = lambda: [memory.make_cache(), attention.make_cache(group_size=16)]
    flags = SimpleNamespace(kv_bits=4, kv_group_size=Default(64), quantized_kv_start=0)
    quantizer_for(model, flags)
    ours = model.make_cache()
    wanted = [memory.make_cache(), attention.make_cache(format="int4", group_size=16)]
    tokens = mx.array([TEXT[:20]])
    assert mx.array_equal(model(tokens, cache=ours), model(tokens, cache=wanted))


def test_the_server_says_so_if_it_cannot_quantize_later_on(patch, model, caplog):
    flags = SimpleNamespace(kv_bits=4, kv_group_size=Default(64), quantized_kv_start=100)
    quantizer_for(model, flags)
    assert "has no KV cache that mlx-lm can quantize" in caplog.text


@pytest.mark.parametrize("drafts", [False, True])
def test_it_batches_under_mlx_lm(patch, model, drafts):
    prompts = [TEXT[:50], TEXT[60:61], TEXT[70:79]]
    options = {"draft_model": model, "num_draft_tokens": 3} if drafts else {}
    options |= {"return_token_ids": True, "return_prompt_caches": True, "prefill_step_size": 16}
    found = batch_generate(model, TOKENIZER, prompts, max_tokens=[5, 9, 7], **options)
    assert found.token_ids == [greedy(model, x, n) for x, n in zip(prompts, [5, 9, 7], strict=True)]
    assert_holds(model, found.caches[2], prompts[2] + found.token_ids[2], tolerance=1e-3)


class Scans(mk.nn.Recurrent):
    """Its ops have parameters among their tokens, and its output has a bias."""

    def __init__(self, states=2):
        super().__init__(16, states=states)
        self.inputs, self.out = mk.nn.Linear(16, 42), mk.nn.Linear(16, 16)
        self.rates = mx.random.uniform(-3, 0, (16, 4))

    def mix(self, x, run):
        dt, steps, B, C, z = mx.split(self.inputs(x), [16, 18, 22, 26], axis=2)
        A = -mx.exp(self.rates)
        y = run(mk.selective_scan, x, dt, A, B, C, z=z, dt_softplus=True)
        heads = mx.unflatten(y, 2, (2, 8)), steps, A[:2, 0], B[:, :, None], C[:, :, None]
        return self.out(run(mk.ssd, *heads, D=A[2:4, 0], dt_softplus=True).flatten(2))

    def directly(self, x):
        return self.mix(x, lambda op, *args, **kwargs: op(*args, **kwargs)[0])


def test_padded_and_packed_sequences_equal_each_alone():
    layer, x = Scans(), mx.random.normal((1, 12, 16))
    mask = mx.arange(12)[None] % 4 != 1
    kept = mx.array([t for t in range(12) if t % 4 != 1])
    y = layer(mx.where(mask[..., None], x, float("nan")), mask)
    assert relative_rms(y[:, kept], layer.directly(x[:, kept])) < 1e-5
    assert not y[:, 1::4].any()

    def packed():
        return layer(x, cu_seqlens=mx.array([0, 5, 12])).square().sum()

    def apart():
        return layer.directly(x[:, :5]).square().sum() + layer.directly(x[:, 5:]).square().sum()

    found, expected = (nn.value_and_grad(layer, loss)()[1] for loss in (packed, apart))
    assert relative_rms(found["rates"], expected["rates"]) < 1e-4


def test_each_row_rolls_back_by_itself_also_in_a_copy(patch):
    layer, x = Scans(), mx.random.normal((2, 60, 16))
    cache = layer.make_cache()
    layer(x[:, :57], cache=cache)
    for t in range(57, 60):
        layer(x[:, t : t + 1], cache=cache)
    cache = pickle.loads(pickle.dumps(cache))
    mk.lm.rollback([cache], [9, 2])
    y = layer(mx.stack([x[0, 51:52], x[1, 58:59]]), cache=cache)
    expected = layer.directly(x)
    assert relative_rms(y[:, 0], mx.stack([expected[0, 51], expected[1, 58]])) < 1e-5


def test_mistakes_in_a_layer_leave_its_cache_alone():
    x, taps = mx.ones((1, 3, 16)), mx.ones((16, 2))
    for states, message in [(1, "more than its states=1"), (3, "2 times, but the layer has")]:
        cache = Scans(states).make_cache()
        with pytest.raises(ValueError, match=message):
            Scans(states)(x, cache=cache)
        assert cache.empty()
    for mix, error, message in [
        (lambda x, run: run(mk.attention, x, x, x), ValueError, "expected one of mk.gated_delta"),
        (lambda x, run: run(mk.causal_conv1d, x, taps, x[:, :1]), ValueError, "no initial_state"),
        (lambda x, run: run(mk.causal_conv1d, x[:, 1:], taps), ValueError, "expected those of x"),
        (lambda x, run: run(mk.causal_conv1d, x, np.ones((16, 2))), TypeError, "weight is no MLX"),
    ]:
        layer = Scans(1)
        layer.mix = mix
        with pytest.raises(error, match=message):
            layer(x)


def test_a_layer_that_carries_its_own_state_is_told_what_to_build_on(patch, model):
    model.make_cache = lambda: [ArraysCache(2)]
    with pytest.raises(ValueError, match=r"on mk\.nn\.Recurrent"):
        mk.lm.PrefixCache(model)


def test_a_window_drops_old_keys_also_in_a_batch_and_in_a_file(patch, model, tmp_path):
    cache, sizes = model.make_cache(), []
    for start in range(0, 1200, 100):
        feed(model, cache, TEXT[start : start + 100])
        sizes.append(cache[1].pages.nbytes)
    assert sizes[-1] == sizes[5]
    with pytest.raises(ValueError, match="has dropped its older keys"):
        mk.lm.rollback(cache[1:], 400)
    mk.lm.rollback(cache, 16)
    save_prompt_cache(file := str(tmp_path / "cache.safetensors"), cache)
    loaded, short = load_prompt_cache(file), model.make_cache()
    feed(model, short, TEXT[:5])
    batch = [type(a).merge([a, b]) for a, b in zip(short, loaded, strict=True)]
    assert batch[1].nbytes < 1.1 * cache[1].nbytes
    assert_holds(model, batch, TEXT[:5], TEXT[:1184], tolerance=1e-3)
    assert_holds(model, [x.extract(1) for x in batch], TEXT[:1184] + list(b"so"), tolerance=1e-3)


def test_a_window_keeps_every_key_for_a_prefix_cache(patch, model, tmp_path):
    mk.lm.PrefixCache(model, directory=tmp_path).prefill(TEXT[:1001], step=100)
    cache, reused = mk.lm.PrefixCache(model, directory=tmp_path).prefill([*TEXT[:200], 200])
    assert reused > 150
    assert_holds(model, cache, TEXT[:200], tolerance=1e-3)


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_stored_prompt_is_not_cut_to_keys_that_have_been_dropped(is_patched):
    layer, store = mk.nn.Attention(32, 2, window=8), LRUPromptCache()
    cache = layer.make_cache()
    for _ in range(6):
        layer(mx.ones((1, 100, 32)), cache=cache)
    with mk.patch() if is_patched else contextlib.nullcontext():
        store.insert_cache("m", TEXT[:600], [cache])
        assert store.fetch_nearest_cache("m", TEXT[:100])[0] is None
    with pytest.raises(ValueError, match="another window"):
        mk.nn.Attention(32, 2)(mx.ones((1, 1, 32)), cache=cache)


def test_rollback_is_not_misled_by_edits_in_place(patch):
    layer, whole, taps = Scans(1), mx.random.normal((1, 10, 16)), mx.random.normal((16, 4))
    layer.mix = lambda x, run: run(mk.causal_conv1d, x, taps)
    cache, x, mask = layer.make_cache(), whole[:, :8], mx.ones((1, 8), mx.bool_)
    x += layer(x, mask, cache)
    mask[:, 4:] = False
    mk.lm.rollback([cache], 2)
    assert relative_rms(layer(whole[:, 6:], cache=cache), layer(whole)[:, 6:]) < 1e-5


@pytest.mark.skipif(mx.metal.is_available(), reason="on a Mac, MLX has good products")
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_linear_layer_runs_on_our_kernel_without_a_patch(is_quantized):
    ours, stock, x = (
        nn.Sequential(mk.nn.Linear(64, 32)),
        nn.Sequential(nn.Linear(64, 32)),
        mx.ones((3, 64)),
    )
    stock.update(ours.parameters())
    for layer in (ours, stock) if is_quantized else ():
        nn.quantize(layer)
    with plans.watched() as found:
        assert relative_rms(ours(x), stock(x)) < 1e-5
    assert [plan.variant for plan, _ in found] == ["native"]
