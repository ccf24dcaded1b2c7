"""The server honours each field of a request, or refuses it with status 400."""

import json
import shutil
import urllib.error
import urllib.request
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import load

from tests.support import models
from tests.support.drafts import plain
from tests.support.server import server

pytestmark = pytest.mark.libraries

MESSAGES = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}
LONG_TOKEN = 256  # its text is "one. two"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = models.save("llama", tmp_path_factory.mktemp("server") / "model", vocab_size=257)
    tokenizer = load(folder)[1]
    tokenizer.add_tokens(["one.Ġtwo"])
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    )
    return str(folder)


@pytest.fixture(scope="module")
def ask(folder):
    """It gives the status and the reply. Fields with a prompt go to the text endpoint."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with server(Path(folder).with_name("log"), [], ["--model", folder]) as text_url:

        def post(fields):
            chat_url = text_url.replace("/completions", "/chat/completions")
            url, body = (text_url, {}) if "prompt" in fields else (chat_url, {"messages": MESSAGES})
            data = json.dumps(body | {"max_tokens": 4} | fields).encode()
            try:
                response = direct.open(url, data, timeout=300)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                text = response.read().decode()
            is_stream = fields.get("stream") and response.status == 200
            return response.status, text if is_stream else json.loads(text)

        yield post


def tokens_of(reply):
    return [entry["id"] for entry in reply["choices"][0]["logprobs"]["content"]]


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 1, "response_format": {"type": "text"}, "modalities": ["text"], "tools": []},
        {"user": "me", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"},
        dict.fromkeys(["temperature", "top_p", "stream", "stop", "n", "audio", "top_logprobs"]),
        {"tools": [TOOL], "tool_choice": "none", "parallel_tool_calls": False},
        {"prompt": "<Hi>", "best_of": 1, "echo": False, "suffix": "", "xtc_probability": 0},
        {"prompt": ["<Hi>"]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_metadata_and_neutral_values_change_nothing(ask, folder, fields):
    model, tokenizer = load(folder)
    status, reply = ask(fields | {"logprobs": True})
    assert status == 200
    assert tokens_of(reply) == plain(model, tokenizer.encode("<Hi>"), 4)[0]


@pytest.mark.parametrize("seed", [None, 1], ids=["in a batch", "alone"])
def test_a_stop_string_inside_a_token_ends_the_answer(ask, seed):
    fields = {"logit_bias": {LONG_TOKEN: 100}, "seed": seed}
    assert ask(fields)[1]["choices"][0]["message"]["content"] == "one. two" * 4
    for stop, expected in [(".", "one"), (["?", "woon"], "one. t")]:
        (choice,) = ask(fields | {"stop": stop})[1]["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (expected, "stop")


@pytest.mark.parametrize("seed", [None, 1], ids=["in a batch", "alone"])
def test_an_answer_may_end_like_the_start_of_a_stop_string(ask, folder, seed):
    """The penalty lets the long token come once, and then the end of the text."""
    bias = {LONG_TOKEN: 100, load(folder)[1].eos_token_id: 80}
    fields = {"logit_bias": bias, "presence_penalty": 40, "seed": seed, "logprobs": True}
    (choice,) = ask(fields | {"stop": "two!"})[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one. two", "stop")
    assert choice["logprobs"]["content"][0]["token"] == "one.Ġtwo"


def test_top_logprobs_come_in_order_beside_the_token_that_was_drawn(ask, folder):
    model, tokenizer = load(folder)
    fields = {"temperature": 2.0, "seed": 5, "logprobs": True}
    drawn = tokens_of(ask(fields)[1])
    reply = ask(fields | {"top_logprobs": 3})[1]
    assert tokens_of(reply) == drawn != tokens_of(ask(fields | {"seed": 6})[1])
    for index, entry in enumerate(reply["choices"][0]["logprobs"]["content"]):
        (expected,) = plain(model, tokenizer.encode("<Hi>") + drawn[:index], 1)[1]
        assert entry["token"] == tokenizer.convert_ids_to_tokens(drawn[index])
        assert entry["logprob"] == pytest.approx(expected[drawn[index]], abs=1e-4)
        assert [x["id"] for x in entry["top_logprobs"]] == np.argsort(-expected)[:3].tolist()


def test_a_stream_ends_whatever_its_options_leave_out(ask):
    status, text = ask({"stream": True, "stream_options": {"include_obfuscation": False}})
    assert status == 200
    assert text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "no schema"}}},
        {"response_format": {"type": "json_object"}, "tools": [TOOL]},
        {"response_format": {"type": "yaml"}},
        {"tool_choice": "required", "tools": [TOOL]},
        {"parallel_tool_calls": False, "tools": [TOOL]},
        {"tools": [TOOL]},
        {"functions": [TOOL["function"]]},
        {"reasoning_effort": "low"},
        {"modalities": ["text", "audio"]},
        {"web_search_options": {}},
        {"temprature": 0.5},
        {"role_mapping": {"user": "Q: "}},
        {"logprobs": True, "stream": True},
        {"num_draft_tokens": 5},
        {"echo": True, "prompt": "Hi"},
        {"suffix": "!", "prompt": "Hi"},
        {"best_of": 2, "prompt": "Hi"},
        {"messages": MESSAGES, "prompt": "Hi"},
        {"prompt": ["Hi", "Ho"]},
        {"temperature": -1},
        {"logit_bias": {"257": 1}},
        {"seed": -1},
        {"top_k": 257, "temperature": 1},
        {"xtc_threshold": 0.9, "xtc_probability": 0.5, "temperature": 1},
        {"stop": [7]},
        {"stop": ["\ud83d"]},
        {"prompt": ""},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_honoured_is_refused_by_name(ask, fields):
    status, reply = ask(fields)
    assert status == 400
    assert next(iter(fields)) in reply["error"]["message"]
    assert ask({})[0] == 200


def test_a_request_that_meets_a_nan_fails_alone(folder, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "broken")
    weights = mx.load(f"{folder}/model.safetensors")
    weights["model.embed_tokens.weight"][load(folder)[1].encode("!")[0]] = np.nan
    mx.save_safetensors(str(broken / "model.safetensors"), weights)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with server(tmp_path / "log", [], ["--model", broken]) as url:

        def post(**fields):
            return direct.open(url, json.dumps({"max_tokens": 1} | fields).encode(), timeout=300)

        for more in ({}, {"seed": 1}):  # in a batch, and alone
            with pytest.raises(urllib.error.HTTPError) as failure:
                post(prompt="Hi!", **more)
            assert failure.value.status == 500
            assert "logits hold a NaN" in json.load(failure.value)["error"]["message"]
        assert b"logits hold a NaN" in post(prompt="Hi!", stream=True).read()
        assert json.load(post(prompt="Hi"))["usage"]["completion_tokens"] == 1
