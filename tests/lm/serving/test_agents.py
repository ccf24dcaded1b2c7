"""What agents need of the real server: replies that parse, limits, hang-ups and restarts."""

import contextlib
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jsonschema
import mlx.core as mx
import openai
import psutil
import pytest
from mlx_lm import load

from mlxkernels.bench import server_process
from mlxkernels.lm.serving.response_format import Constraint
from mlxkernels.lm.serving.server_requests import MOST_WAITING
from tests.support import models
from tests.support.cases import full
from tests.support.drafts import plain
from tests.support.running import TEXT

pytestmark = pytest.mark.libraries

SYSTEM = bytes(TEXT[:300]).decode()
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "marker": {"const": "<think> and </think>"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 3},
    },
    "required": ["name", "marker", "age", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = models.save("qwen3_5", tmp_path_factory.mktemp("agents") / "model", vocab_size=260)
    tokenizer = load(folder)[1]
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ opening }}"
    (folder / "chat_template.jinja").write_text(template)
    return folder


@contextlib.contextmanager
def serving(folder, log, *flags):
    with server_process.running(["server", "--model", folder, *flags], log) as port:
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{port}/v1"
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as api:

            def ask(question="Hi", system=SYSTEM, **fields):
                messages = [{"role": "system", "content": system}]
                messages.append({"role": "user", "content": question})
                fields = {"max_tokens": 6} | fields
                return api.chat.completions.create(model=str(folder), messages=messages, **fields)

            yield SimpleNamespace(ask=ask, port=port, log=log)


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--draft", "lookup", "--num-draft-tokens", "3", "--decode-concurrency", "8"]
    flags += ["--kv-bits", "8", "--quantized-kv-start", "340"]
    with serving(folder, folder.with_name("log"), *flags) as running:
        yield running
    assert "Traceback" not in running.log.read_text()


def under(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("count", [16, full(200)])
def test_every_reply_under_a_schema_validates(server, count):
    def reply(index):
        fields = {"response_format": under(SCHEMA), "temperature": index % 3, "max_tokens": 200}
        fields["seed"] = index if index % 15 == 0 else None
        question = 'Like {"name": "Ann", "marker": "<think> and </think>", "age": 7, "tags": []}'
        if index % 2:
            chunks = server.ask(question, stream=True, **fields)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return server.ask(question, **fields).choices[0].message.content

    with ThreadPoolExecutor(4) as clients:
        replies = list(clients.map(reply, range(count)))
    for text in replies:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(replies)) > count // 2


def test_json_object_gives_an_object(server, folder):
    bias = {str(token): 50 for token in load(folder)[1].encode("}")}
    reply = server.ask(response_format={"type": "json_object"}, logit_bias=bias, top_logprobs=5)
    assert reply.choices[0].message.content == "{}"
    assert len(reply.choices[0].logprobs.content[0].top_logprobs) == 1


def test_thoughts_come_before_the_json(server, folder):
    ending = {str(load(folder)[1].think_end_id): 50}
    begun = {"chat_template_kwargs": {"opening": "<think>"}}
    fields = {"response_format": under({"enum": [17]}), "logit_bias": ending, "extra_body": begun}
    reply = server.ask(**fields, logprobs=True)
    assert reply.choices[0].logprobs.content[0].token == "</think>"
    assert reply.choices[0].message.content == "17"


def test_a_reply_cannot_end_while_it_thinks(folder):
    tokenizer = load(folder)[1]
    logits = Constraint(tokenizer, SCHEMA, is_thinking=True)(mx.array([1]), mx.zeros((1, 260)))
    assert mx.isinf(logits[0]).tolist() == [x in tokenizer.eos_token_ids for x in range(260)]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_cause(server, schema, cause):
    with pytest.raises(openai.BadRequestError, match=f"response_format.*{cause}"):
        server.ask(response_format=under(schema))


@pytest.mark.parametrize(("size", "limit"), [(5, "4 MiB"), (33, "32 MiB")])
def test_a_request_that_is_too_large_is_refused(server, size, limit):
    with pytest.raises(openai.APIStatusError, match=limit) as refusal:
        server.ask("a" * (size << 20))
    assert refusal.value.status_code == 413


def endless_request(port, ends, **fields):
    body = {"prompt": "Go on", "max_tokens": 10**9, "logit_bias": dict.fromkeys(ends, -100)}
    text = json.dumps(body | fields)
    connection = socket.create_connection(("127.0.0.1", port))
    head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n"
    connection.sendall((head + text).encode())
    return connection


def test_a_full_queue_refuses_and_clients_that_hang_up_free_it(server, folder):
    """None of these answers would ever end, so the last is served only if their rows are freed."""
    ends = load(folder)[1].eos_token_ids
    with contextlib.ExitStack() as connections:
        for index in range(8 + MOST_WAITING):
            connections.enter_context(endless_request(server.port, ends, stream=index % 2 == 0))
        time.sleep(2)
        with pytest.raises(openai.APIStatusError, match="are waiting") as refusal:
            server.ask(timeout=60)
        assert refusal.value.status_code == 503
    for _ in range(600):
        with contextlib.suppress(openai.InternalServerError):
            server.ask(timeout=120)
            break
        time.sleep(0.1)
    with endless_request(server.port, ends, seed=1):  # it is served alone
        time.sleep(1)
    assert server.ask(timeout=120).usage.completion_tokens == 6


def test_a_seeded_client_that_hangs_up_ends_its_prefill(server):
    with endless_request(server.port, [], seed=1, prompt="a" * 10**6):
        time.sleep(1)
    assert server.ask(timeout=120).usage.completion_tokens == 6


def test_a_system_prompt_is_reused_with_drafts_and_after_a_quantized_turn(server):
    system = SYSTEM[::-1]
    server.ask("A question that takes the cache past the start of its quantization.", system)
    usage = server.ask("Why?", system).usage
    assert usage.prompt_tokens_details.cached_tokens >= 300


def tokens_of(reply):
    return [entry.id for entry in reply.choices[0].logprobs.content]


@pytest.mark.parametrize("kills", [2, full(20)])
def test_a_server_that_is_killed_while_it_writes_never_answers_wrongly(folder, tmp_path, kills):
    (model, tokenizer), draw, prefixes = load(folder), random.Random(0), tmp_path / "prefixes"
    systems, reused, interrupted = [SYSTEM[:100]], 0, 0
    for _ in range(kills + 1):
        with serving(folder, tmp_path / "log", "--prompt-cache-dir", prefixes) as running:
            for system in systems[-3:]:
                question = str(draw.random())
                reply = running.ask(question, system, logprobs=True)
                expected = plain(model, tokenizer.encode(f"[{system}][{question}]"), 6)[0]
                assert tokens_of(reply) == expected[: len(tokens_of(reply))]
                reused += reply.usage.prompt_tokens_details.cached_tokens > 50
            systems.append(f"{draw.random()} {SYSTEM[:100]}")
            with endless_request(running.port, [], prompt=f"[{systems[-1]}][", max_tokens=1):
                interrupted += wait_for(prefixes / ".prefixes.unfinished")
    assert reused >= kills
    assert interrupted


def wait_for(path):
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        if path.exists():
            return True
    return False


@pytest.mark.full
def test_memory_is_level_over_a_thousand_requests(folder, tmp_path):
    flags = ["--draft", "lookup", "--kv-bits", "8", "--quantized-kv-start", "330", "--snapshots=4"]
    flags += ["--prompt-cache-dir", tmp_path / "prefixes", "--prompt-cache-dir-bytes", "5MB"]
    with serving(folder, tmp_path / "log", *flags) as running, ThreadPoolExecutor(4) as clients:
        (process,) = (x for x in psutil.Process().children() if str(running.port) in x.cmdline())

        def ask(index):
            fields = {"response_format": under(SCHEMA)} if index % 4 == 0 else {}
            running.ask(f"{index} " * (index % 9 + 1), max_tokens=10 + index % 20, **fields)

        sizes = []
        for first in range(0, 1000, 200):
            list(clients.map(ask, range(first, first + 200)))
            sizes.append(process.memory_info().rss / 2**20)
    print(f"\nMiB after each 200 requests: {sizes}")
    assert sizes[-1] < sizes[1] + 16
