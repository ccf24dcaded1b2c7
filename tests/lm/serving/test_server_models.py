"""The server answers with the adapter and the draft model that a request means."""

import json
import os

import mlx.core as mx
import numpy as np
import openai
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner import linear_to_lora_layers

from tests.support import models
from tests.support.drafts import plain
from tests.support.server import server

# The client calls text completions deprecated.
pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore:deprecated")]


def client_of(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    base = url.removesuffix("/completions")
    return openai.OpenAI(base_url=base, api_key="none", max_retries=0, http_client=direct)


def save_adapter(folder, seed):
    model, settings = models.build("llama"), {"rank": 2, "scale": 4.0, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, 2, settings)
    mx.random.seed(seed)
    factors = tree_flatten(model.trainable_parameters())
    weights = {name: 0.2 * mx.random.normal(x.shape) for name, x in factors}
    folder.mkdir()
    mx.save_safetensors(folder / "adapters.safetensors", weights)
    config = {"num_layers": 2, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def assert_answered_by(answer, folder, adapter):
    model, tokenizer = load(folder, adapter_path=adapter)
    tokens, logprobs = plain(model, tokenizer.encode("Hello"), 4)
    got = answer.choices[0].logprobs.content
    assert [entry["id"] for entry in got] == tokens
    np.testing.assert_allclose([x["logprob"] for x in got], logprobs[range(4), tokens], atol=1e-4)


@pytest.mark.parametrize("drafts", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_request_gets_the_adapter_that_it_means(tmp_path, monkeypatch, drafts):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))  # which /v1/models scans
    folder, other = (str(models.save("llama", tmp_path / name)) for name in ("base", "other"))
    first, second = (save_adapter(tmp_path / f"adapter {seed}", seed) for seed in (1, 2))
    typed = os.path.relpath(folder)
    flags = ["--model", typed, "--adapter-path", first, *["--draft-model", other] * drafts]
    with server(tmp_path / "log", [], flags) as url, client_of(url) as client:
        (listed,) = client.models.list()
        cases = [
            (typed, None, first),
            (listed.id, None, first),
            ("default_model", None, first),
            ("default_model", second, second),
            (typed, second, second),
            (typed, "", None),
            (other, None, None),
        ]
        for name, asked, expected in cases:
            fields = {"logprobs": True, "adapters": asked}
            answer = client.completions.create(
                model=name, prompt="Hello", max_tokens=4, extra_body=fields
            )
            assert_answered_by(answer, folder, expected)
    assert ("drafts were accepted" in (tmp_path / "log").read_text()) == drafts


def test_an_adapter_without_a_model_is_for_the_model_that_is_named(tmp_path):
    folder, adapter = str(models.save("llama", tmp_path / "base")), save_adapter(tmp_path / "a", 1)
    with server(tmp_path / "log", [], ["--adapter-path", adapter]) as url, client_of(url) as client:
        answer = client.completions.create(
            model=folder, prompt="Hello", max_tokens=4, logprobs=True
        )
    assert_answered_by(answer, folder, adapter)
