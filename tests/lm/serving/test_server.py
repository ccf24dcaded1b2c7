"""mlx-lm's server, on loopback, with clients that talk to it at once and for several turns."""

import json
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mlx_lm import load, tokenizer_utils
from mlx_lm import server as stock_server
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors

import mlxkernels as mk
from mlxkernels.cli import main
from tests.support import models, processes
from tests.support.cases import full
from tests.support.drafts import plain, save_with_head
from tests.support.running import TEXT
from tests.support.server import server

PAGES = ["--kv-bits", "8", "--quantized-kv-start", "0"]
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
                body["seed"] = 1 if start == 300 and len(turns) != 1 else None  # it is served alone
                with direct.open(url, json.dumps(body).encode(), timeout=300) as response:
                    turns.append((prompt, json.load(response)))
                prompt += turns[-1][1]["choices"][0]["text"] + follow_up
            return turns

        with ThreadPoolExecutor(4) as pool:
            conversations = list(pool.map(converse, [0, 100, 200, 300]))
    log, is_paged = (tmp_path / "log").read_text(), flags[-4:] == PAGES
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


def provider_for(monkeypatch, *flags):
    """The `ModelProvider` that `mlxkernels lm server` would serve with, with its model loaded."""
    found = []

    def run(host, port, provider):
        provider.load_default()
        found.append(provider)

    monkeypatch.setattr(stock_server, "run", run)
    assert main(["lm", "server", *flags]) == 0
    return found[0]


@pytest.mark.parametrize(
    ("name", "flags", "note"),
    [
        ("qwen3_5", [], "takes 4 bits once it holds 5000 tokens"),
        ("qwen3_5", ["--quant", "12"], "takes 4 bits once it holds 12 tokens"),
        ("qwen3_5", ["--quantized-kv-start", "0"], "is in int4 pages"),
        ("gpt_oss", [], "stays in 16 bits"),
    ],
)
def test_a_cache_is_quantized_from_its_start_on(tmp_path, monkeypatch, capsys, name, flags, note):
    folder = str(models.save(name, tmp_path / "model"))
    provider = provider_for(monkeypatch, "--model", folder, "--kv-bits", "4", *flags)
    assert note in capsys.readouterr().err
    kind = type(make_prompt_cache(provider.model)[1]).__name__
    assert kind == ("PagedLayer" if "pages" in note else "KVCache")


def test_a_token_that_only_the_model_has_decodes_to_nothing(tmp_path, monkeypatch):
    folder = models.save("llama", tmp_path / "model", vocab_size=260)
    monkeypatch.setattr(tokenizer_utils, "_is_spm_decoder", lambda decoder: True)
    detokenizer = provider_for(monkeypatch, "--model", str(folder)).tokenizer.detokenizer
    detokenizer.add_token(259)
    assert detokenizer.last_segment == ""


def test_a_typed_group_size_is_not_replaced_by_one_that_fits(tmp_path, monkeypatch):
    folder = str(models.save("qwen3_5", tmp_path / "model"))
    with pytest.raises(ValueError, match="cannot take 8 bits in groups of 64"):
        provider_for(monkeypatch, "--model", folder, "--kv-bits", "8", "--kv-group-size", "64")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--draft", "mtp"], "holds no MTP head"),
        pytest.param(["--adapter-path", "no adapter"], "no adapter", marks=pytest.mark.full),
        ([], "Address already in use"),
    ],
)
@pytest.mark.libraries
def test_a_server_that_cannot_work_exits(tmp_path, flags, cause):
    folder = str(models.save("qwen3_5", tmp_path / "model"))
    command = [sys.executable, "-m", "mlxkernels", "lm", "server", "--model", folder, *flags]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = processes.free_port() if flags else taken.getsockname()[1]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode > 0
    assert cause in done.stderr.splitlines()[-1]


@pytest.mark.libraries
def test_requests_keep_to_the_bytes_for_stored_prompts(tmp_path):
    folder = str(models.save("llama", tmp_path / "model"))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    flags = ["--model", folder, "--draft", "lookup", "--prompt-cache-bytes", "1"]
    with server(tmp_path / "log", [], flags) as url:
        for seed in (None, None, 1, 1):
            body = {"prompt": "The same prompt", "max_tokens": 2, "seed": seed}
            with direct.open(url, json.dumps(body).encode(), timeout=300) as response:
                assert json.load(response)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
