"""Resuming from a shared prefix: `PrefixCache`, mlx-lm's store of prompts, and its server."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import load
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import LRUPromptCache

import mlxkernels as mk
from mlxkernels.lm.cache import prompt_store
from tests.support import models
from tests.support.running import MAIN, TEXT, assert_holds, filled
from tests.support.server import server


@pytest.mark.parametrize("name", [*MAIN, "falcon_h1"])
def test_a_prompt_resumes_near_where_it_leaves_a_stored_one(patch, name):
    model = models.build(name)
    prefixes = mk.lm.PrefixCache(model, snapshots=8)
    assert prefixes.prefill(TEXT[:401], step=150)[1] == 0
    for shared, least in [(400, 400), (390, 390), (360, 260), (120, 20), (5, 0)]:
        prompt = TEXT[:shared] + [200, 201][: 1 + (shared < 400)]
        cache, reused = prefixes.prefill(mx.array(prompt))
        assert least <= reused <= shared
        assert_holds(model, cache, prompt[:-1])


@pytest.mark.parametrize("budget", [0, 60_000, 300_000])
def test_the_budget_holds(patch, budget):
    model = models.build("mamba")
    prefixes = mk.lm.PrefixCache(model, max_bytes=budget)
    for start in (0, 1000, 2000, 3000):
        prefixes.prefill(TEXT[start : start + 900])
        assert prefixes.nbytes <= budget
    cache, reused = prefixes.prefill(TEXT[3000:3800])
    assert (reused > 600) == (budget > 0)
    assert_holds(model, cache, TEXT[3000:3799])


def test_mistakes():
    model = models.build("mamba")
    with pytest.raises(ValueError, match="the model is not patched"):
        mk.lm.PrefixCache(model)
    with mk.patch(), pytest.raises(ValueError, match="the prompt's length is 0"):
        mk.lm.PrefixCache(model).prefill([])
    with pytest.raises(ValueError, match="rollback_window is -1; expected 0 to 4096"):
        mk.patch(rollback_window=-1)


def test_the_store_keeps_prefixes_and_asks_only_for_what_is_in_reach(patch):
    model, store = models.build("qwen3_5"), LRUPromptCache()
    for length in (20, 100):
        store.insert_cache("m", TEXT[:length], filled(model, TEXT[:length]))
    for shared, resumed in [(100, 100), (90, 90), (50, 20), (10, 10)]:
        cache, rest = store.fetch_nearest_cache("m", [*TEXT[:shared], 200])
        assert rest == [*TEXT[resumed:shared], 200]
        assert_holds(model, cache, TEXT[:resumed])


def test_a_quantized_cache_serves_no_prefix_from_before_its_start(patch):
    model, store = models.build("llama"), LRUPromptCache()
    prompt_store.configure(store, prompt_store.Settings(quantized_from=50))
    store.insert_cache("m", TEXT[:20], filled(model, TEXT[:20]))
    store.insert_cache("m", TEXT[:99], [x.to_quantized(32, 8) for x in filled(model, TEXT[:99])])
    for shared, resumed in [(60, 60), (40, 20)]:
        cache, _ = store.fetch_nearest_cache("m", [*TEXT[:shared], 200])
        assert (cache[0].offset, hasattr(cache[0], "bits")) == (resumed, resumed >= 50)


def test_a_cache_that_speculation_left_short_of_its_key(patch):
    model, store = models.build("qwen3_5"), LRUPromptCache()
    store.insert_cache("m", TEXT[:50], filled(model, TEXT[:49]))
    cache, rest = store.fetch_nearest_cache("m", TEXT[:55])
    assert rest == TEXT[49:55]
    assert_holds(model, cache, TEXT[:49])


@pytest.mark.parametrize(
    ("name", "snapshots", "drafts"),
    [
        ("qwen3_5", True, False),
        pytest.param("nemotron_h", False, True, marks=pytest.mark.full),
        pytest.param("jamba", False, False, marks=pytest.mark.full),
        pytest.param("kimi_linear", True, True, marks=pytest.mark.full),
    ],
)
@pytest.mark.libraries
def test_the_server_answers_diverging_requests_as_from_cold(tmp_path, name, snapshots, drafts):
    folder = str(models.save(name, tmp_path / "model"))
    text = bytes(TEXT[:300]).decode()
    prompts = [text, text[:298] + "!", text[:200] + "? Why", text[:90] + "#", text + " And so"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    options = ["--model", folder, *["--draft-model", folder] * drafts]
    with server(tmp_path / "log", ["--snapshots", "8"] * snapshots, options) as url:

        def ask(prompt):
            body = {"prompt": prompt, "max_tokens": 6, "temperature": 0.0, "logprobs": True}
            with direct.open(url, json.dumps(body).encode(), timeout=120) as response:
                return json.load(response)

        answers = [ask(text)]
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers += pool.map(ask, prompts)

    model, tokenizer = load(folder)  # stock
    for prompt, answer in zip([text, *prompts], answers, strict=True):
        cold = list(generate_step(mx.array(tokenizer.encode(prompt)), model, max_tokens=6))
        got = answer["choices"][0]["logprobs"]["content"]
        assert [entry["id"] for entry in got] == [token for token, _ in cold]
        np.testing.assert_allclose(
            [entry["logprob"] for entry in got], [x[t].item() for t, x in cold], atol=1e-4
        )
    reused = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
    assert reused[0] == 0
    assert reused[3] > 100 if snapshots else drafts <= (max(reused) > 290)
