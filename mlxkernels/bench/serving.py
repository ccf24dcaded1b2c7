"""The real server over HTTP, with four clients that share a long system prompt."""

import functools
import importlib
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from mlxkernels.bench import example, generation, server_process
from mlxkernels.bench.harness import Row, Settings, Skip, Suite, Wrong, note, require, show_table
from mlxkernels.bench.server_process import Reply
from mlxkernels.bench.speculation import MODEL, editing_task

_CLIENTS = 4
_FEATURES = "--draft", "lookup", "--kv-bits", "8", "--snapshots", "8"
_HYBRID = "Qwen3.5, 4 bits"
_MOST_SYSTEM_TOKENS, _MOST_STEPS = 8192, 4096
_PASSAGE_WORDS = 100
_PEOPLE = "lighthouse keeper", "baker", "pilot", "gardener", "teacher", "sailor", "painter"
_EVENTS = "storm", "lost key", "long journey", "strange letter", "winter night"
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}\n\n{% endfor %}"
_TEMPERATURE = 0.7  # of free text
_WRITING_SECONDS = 60


class _Workload(NamedTuple):
    model: str
    template: str
    system: str
    steps: int

    def command(self, *flags: str | Path) -> list[str | Path]:
        return ["server", "--model", self.model, "--chat-template", self.template, *flags]

    def edit(self, index: int) -> dict[str, Any]:
        request, opening = editing_task(_passage("execmodel compound", index))
        return self.fields(request, opening)

    def free_text(self, index: int) -> dict[str, Any]:
        subject = f"a {_PEOPLE[index % len(_PEOPLE)]} and a {_EVENTS[index % len(_EVENTS)]}"
        fields = self.fields(f"Write a long story about {subject}.", "Once upon a time")
        return fields | {"temperature": _TEMPERATURE}

    def fields(self, request: str, opening: str = "") -> dict[str, Any]:
        messages = [
            {"role": "system", "content": self.system},
            {"role": "user", "content": request},
        ]
        begun = {"opening": opening}
        return {"messages": messages, "max_tokens": self.steps, "chat_template_kwargs": begun}


def _passage(topics: str, index: int) -> list[str]:
    """Words from the paragraphs of prose in some topics of Python's language reference."""
    known = importlib.import_module("pydoc_data.topics").topics
    paragraphs = [x for topic in topics.split() for x in known[topic].split("\n\n")]
    words = " ".join(x for x in paragraphs if x[:1].isupper() and x.endswith(".")).split()
    first = index * _PASSAGE_WORDS % (len(words) - _PASSAGE_WORDS)
    return words[first : first + _PASSAGE_WORDS]


def _system_prompt(tokenizer: Any, length: int) -> str:
    """Examples of edits, without which a small model would rather chat than edit."""
    text, tokens = "You are an editor. Here are some requests, with their answers.", list[int]()
    for index in itertools.count():
        if len(tokens) >= length:
            break
        words = _passage("types", index)
        text += f"\n\n{editing_task(words)[0]}\n\n{' '.join(words)}"
        tokens = tokenizer.encode(text, add_special_tokens=False)
    return str(tokenizer.decode(tokens[:length]))


class _Round(NamedTuple):
    tokens_a_second: float
    replies: list[Reply]


def _rows(settings: Settings, rounds: int) -> list[Row]:
    require("mlx_lm")
    length, steps = settings.sizes["system"], settings.sizes["steps"]
    if length > _MOST_SYSTEM_TOKENS or steps > _MOST_STEPS:
        limits = f"system={_MOST_SYSTEM_TOKENS} and steps={_MOST_STEPS}"
        raise ValueError(f"the serving suite takes at most {limits}.")
    name = settings.model or MODEL
    titles = [name] if settings.model else [name, _HYBRID]
    if not (chosen := [x for x in titles if any(word in x for word in settings.only or [""])]):
        raise ValueError(f"--only takes part of a model's name: {'; '.join(titles)}.")
    try:
        tokenizer = generation.load(name)[1]
    except ValueError as error:
        raise Skip(str(error)) from None
    system = _system_prompt(tokenizer, length)
    template = (tokenizer.chat_template or _PLAIN_TEMPLATE) + "{{ opening }}"
    rows = []
    for title in chosen:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            model = _saved_hybrid(folder / "model", tokenizer) if title == _HYBRID else name
            workload = _Workload(model, template, system, steps)
            note(f"timing {title}")
            figures = _beside_plain_batching(workload, folder, rounds)
            rows.append({"name": title, **figures, **_around_a_restart(workload, folder)})
    return rows


def _saved_hybrid(folder: Path, tokenizer: Any) -> str:
    """Qwen3.5-0.8B's shape, with random weights and this tokenizer's words."""
    shape = example.REAL_SHAPE | {"num_hidden_layers": 24, "vocab_size": len(tokenizer.get_vocab())}
    tokenizer.save_pretrained(folder)
    example.of_shape(shape, quantized=True).save_weights(str(folder / "model.safetensors"))
    config = shape | {"quantization": {"group_size": 64, "bits": 4}}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _at_once(port: int, requests: Sequence[dict[str, Any]]) -> _Round:
    began = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as clients:
        replies = list(clients.map(functools.partial(server_process.chat, port), requests))
    return _Round(sum(x.tokens for x in replies) / (time.perf_counter() - began), replies)


def _beside_plain_batching(workload: _Workload, folder: Path, rounds: int) -> Row:
    """The two servers take turns. A first round, which reads the system prompt, is left out."""
    turns: dict[str, list[list[_Round]]] = {"edits": [], "free_text": []}
    with (
        server_process.running(workload.command(), folder / "plain.log") as plain,
        server_process.running(workload.command(*_FEATURES), folder / "ours.log") as ours,
    ):
        for first in range(0, (rounds + 1) * _CLIENTS, _CLIENTS):
            for task, make in (("edits", workload.edit), ("free_text", workload.free_text)):
                requests = list(map(make, range(first, first + _CLIENTS)))
                turns[task].append([_at_once(port, requests) for port in (plain, ours)])
    row: Row = {}
    for task, (_, *pairs) in turns.items():
        row[task] = _compared([[x.tokens_a_second for x in pair] for pair in pairs])
    edits = turns["edits"][1:]
    waits = [[max(x.first_token_seconds for x in side.replies) for side in pair] for pair in edits]
    texts = [[x.text for pair in edits for x in pair[side].replies] for side in range(2)]
    same = statistics.mean(a == b for a, b in zip(*texts, strict=True))
    return row | {"last_first_token": _compared(waits), "same_edits": same}


def _around_a_restart(workload: _Workload, folder: Path) -> Row:
    """Each server first answers a greeting, by when it has loaded its model."""
    prefixes, replies = folder / "prefixes", []
    command = workload.command(*_FEATURES, "--prompt-cache-dir", prefixes)
    for question in ("What is this about?", "Sum that up."):
        with server_process.running(command, folder / "restart.log") as port:
            server_process.chat(
                port, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
            )
            replies.append(server_process.chat(port, workload.fields(question) | {"max_tokens": 1}))
            _wait_until_still(prefixes)
    cold, restarted = replies
    if restarted.reused <= cold.reused:
        raise Wrong("the server did not resume from its folder.")
    return {"restart": _compared([[cold.first_token_seconds, restarted.first_token_seconds]])}


def _wait_until_still(folder: Path) -> None:
    """The server writes in the background."""
    for _ in range(_WRITING_SECONDS):
        before = folder.stat().st_mtime_ns
        time.sleep(1)
        if folder.stat().st_mtime_ns == before:
            return


def _compared(pairs: Sequence[Sequence[float]]) -> dict[str, float]:
    without, ours = (statistics.median(side) for side in zip(*pairs, strict=True))
    return {"without": without, "ours": ours, "ratio": statistics.median(b / a for a, b in pairs)}


def _lines(row: Row) -> Iterator[list[str]]:
    titles = {
        "edits": "edits, tokens/s",
        "free_text": "free text, tokens/s",
        "last_first_token": "the last client's first token, s",
        "restart": "the first token from cold and after a restart, s",
    }
    for name, title in titles.items():
        yield [title, *(f"{figure:.3g}" for figure in row[name].values())]


def _show(rows: list[Row], console: Console) -> None:
    for row in rows:
        show_table(console, [row["name"], "without", "with", "ratio"], _lines(row))
        console.print(
            f"With {' '.join(_FEATURES)}, {row['same_edits']:.0%} of the edits were equal."
        )


SUITE = Suite({"system": 2000, "steps": 128}, rows=_rows, show_rows=_show)
