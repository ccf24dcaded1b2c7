"""mlx-lm's server, on loopback, with clients that talk to it at once and for several turns."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from mlx_lm import load
from mlx_lm import server as stock_server
from mlx_lm.sample_utils import make_logits_processors

import mlxkernels as mk
from tests import models
from tests.contract.cases import full
from tests.rollback.running import TEXT
from tests.rollback.test_prefixes import server
from tests.speculation.drafts import plain
from tests.speculation.test_commands import save_with_head

PAGES = ["--kv-bits", "8"]
LATE_BITS = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 12}
SETUPS = {
    "pages": PAGES,
    "lookup": ["--draft", "lookup"],
    "mtp on pages": ["--draft", "mtp", *PAGES],
    "a model, with late bits": ["--draft-model", "{}"]
    + [f"--{name.replace('_', '-')}={value}" for name, value in LATE_BITS.items()],
    "a model on pages": ["--draft-model", "{}", *PAGES],
}
ONLY_LETTERS = {str(token): -100.0 for token in range(256) if not 64 <= token < 90}


@pytest.mark.parametrize("setup", ["pages", "lookup", *map(full, list(SETUPS)[2:])])
@pytest.mark.libraries
def test_each_turn_is_answered_as_from_cold(tmp_path, setup):
    folder, flags = save_with_head(tmp_path / "model"), SETUPS[setup]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    options = ["--model", folder, *(flag.format(folder) for flag in flags), "--snapshots", "4"]
    with server(tmp_path / "log", [], options) as url:

        def converse(start):
            prompt, turns = bytes(TEXT[start : start + 9]).decode(), []
            for follow_up in (" And?", " Go on, please.", ""):
                body = {"prompt": prompt, "max_tokens": 10, "temperature": 0.0, "logprobs": True}
                body["logit_bias"] = ONLY_LETTERS  # so that an answer's text gives its tokens back
                body["presence_penalty"] = 0.5
                with direct.open(url, json.dumps(body).encode(), timeout=300) as response:
                    turns.append((prompt, json.load(response)))
                prompt += turns[-1][1]["choices"][0]["text"] + follow_up
            return turns

        with ThreadPoolExecutor(4) as pool:
            conversations = list(pool.map(converse, [0, 100, 200, 300]))
    log, is_paged = (tmp_path / "log").read_text(), flags[-2:] == PAGES
    assert ("in int8 pages" in log) == is_paged
    assert ("drafts were accepted" in log) == (setup != "pages")

    model, tokenizer = load(folder)
    bias = {int(token): value for token, value in ONLY_LETTERS.items()}
    processors = make_logits_processors(bias, presence_penalty=0.5)
    for turns in conversations:
        for index, (prompt, answer) in enumerate(turns):
            with mk.patch():
                cache = (
                    {"prompt_cache": mk.lm.paged_cache(model, format="int8")} if is_paged else {}
                )
                cold = cache | (LATE_BITS if "late" in setup else {})
                tokens, logprobs = plain(
                    model, tokenizer.encode(prompt), 10, logits_processors=processors, **cold
                )
            got = answer["choices"][0]["logprobs"]["content"]
            assert [entry["id"] for entry in got] == tokens
            found = [entry["logprob"] for entry in got]
            np.testing.assert_allclose(found, logprobs[range(10), tokens], atol=5e-3)
            reused = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert reused == (len(turns[index - 1][0]) + 10 if index else 0)


def test_requests_with_kv_bits_are_batched(tmp_path, patch):
    settings = dict.fromkeys(["adapter_path", "draft_model", "chat_template", "seed"])
    settings |= dict.fromkeys(["pipeline", "trust_remote_code", "use_default_chat_template"], False)
    settings |= {"model": save_with_head(tmp_path / "model"), "kv_bits": 4, "kv_group_size": 64}
    for start, is_batched in [(5000, True), (0, True), (12, False)]:
        arguments = SimpleNamespace(**settings, quantized_kv_start=start)
        provider = stock_server.ModelProvider(arguments)
        provider.load_default()
        generator = SimpleNamespace(model_provider=provider, cli_args=arguments)
        assert stock_server.ResponseGenerator._is_batchable(generator, arguments) == is_batched


def test_a_lone_request_on_pages_leaves_sliding_windows_alone(tmp_path, patch):
    model, tokenizer = load(models.save("gemma3_text", tmp_path / "model"))
    options = {"model": model, "tokenizer": tokenizer, "prompt": TEXT[:20], "max_tokens": 3}
    options |= {"kv_bits": 8, "quantized_kv_start": 0, "logits_processors": None}
    caches = [mk.lm.paged_cache(model, format="int8") for _ in range(2)]
    steps = stock_server.stream_generate(**options, prompt_cache=caches[0])
    assert [x.token for x in steps] == plain(model, TEXT[:20], 3, prompt_cache=caches[1])[0]
