"""Run real text through mlx-lm's Qwen3.5, stock and patched, and compare."""

import argparse
import importlib
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import mlxkernels as mk
from mlxkernels.bench import model as example
from mlxkernels.cli.arguments import CommandError, positive, require_mlx_lm
from mlxkernels.core.arrays import HostArray, namespace
from mlxkernels.runtime import plans
from mlxkernels.runtime.call import AnyCall

_ROUNDS = 3
_DECODE_STEPS = 16
_MAX_TOKENS = 8192  # off Metal, stock mlx-lm holds a state for every token


class _Pass(NamedTuple):
    logits: HostArray  # of the prompt's last token and of each decoded one
    prefill_seconds: float
    decode_seconds: float  # for one token


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="an mlx-lm checkpoint: a folder or a Hugging Face name")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's own manual)")
    add("--tokens", type=positive, default=512, help="length of the prompt (default 512)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.tokens > _MAX_TOKENS:
        raise CommandError(f"--tokens is {arguments.tokens}; the demo takes up to {_MAX_TOKENS}.")
    text = _read(arguments.text)
    require_mlx_lm()
    model, tokens = _load(arguments.model, text) if arguments.model else _build(text)
    tokens = tokens[: arguments.tokens + _DECODE_STEPS]
    if len(tokens) <= _DECODE_STEPS:
        raise CommandError(f"the text has {len(tokens)} tokens; {_DECODE_STEPS + 1} are needed.")
    source = arguments.text or "the Python language reference"
    print(f"Text:      {source}: {len(tokens) - _DECODE_STEPS} tokens, then {_DECODE_STEPS} singly")
    print(f"Device:    {mk.device.current('mlx')}", flush=True)
    prefill, decode = _backends(model, tokens)
    print(f"Back end:  prefill {prefill}\n           decode  {decode}", flush=True)

    # A first pass compiles kernels, on a Mac also stock mlx-lm's, so neither side's is timed.
    _run(model, tokens)
    with mk.patch():
        _run(model, tokens)

    stock, patched = [], []
    for _ in range(_ROUNDS):
        stock.append(_run(model, tokens))
        with mk.patch():
            patched.append(_run(model, tokens))

    ours, theirs = patched[0].logits, stock[0].logits
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    same = int((ours.argmax(-1) == theirs.argmax(-1)).sum())
    print(f"Agreement: logits within {error:.1e} (relative RMS); {same} of {len(ours)} top tokens")
    for title, field in (("Prefill:", "prefill_seconds"), ("Decode:", "decode_seconds")):
        before, after = (
            statistics.median(getattr(one, field) for one in passes) * 1e3
            for passes in (stock, patched)
        )
        print(
            f"{title:10} stock {before:.1f} ms, patched {after:.1f} ms: "
            f"speed-up {before / after:.2f}x for the whole model"
        )
    # A 16-bit model turns any change of rounding into differences of about a percent.
    return 0 if error < (5e-2 if arguments.model else 1e-3) else 1


def _read(path: Path | None) -> str:
    if path is None:
        return example.text()
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text: {error}") from error
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error


def _build(text: str) -> tuple[Any, list[int]]:
    print("Model:     a small Qwen3.5 with RANDOM weights and real head sizes; bytes are tokens")
    return example.small_qwen(), list(text.encode())


def _load(name: str, text: str) -> tuple[Any, list[int]]:
    try:
        model, tokenizer = importlib.import_module("mlx_lm").load(name)
    except Exception as error:  # the hub, the file system and mlx-lm each have their own types
        raise CommandError(f"cannot load the model {name}: {error}") from error
    print(f"Model:     {name}")
    return model, tokenizer.encode(text)


def _backends(model: Any, tokens: list[int]) -> tuple[mk.Explanation, mk.Explanation]:
    """Where the model's recurrence runs, in prefill and in decoding."""
    seen: dict[bool, mk.Explanation] = {}
    find = plans.find

    def observed(call: AnyCall) -> plans.Plan:
        plan = find(call)
        # The last op that a layer plans is its recurrence, or a fused kernel that holds it.
        seen[plan.signature.mean_length == 1] = plan.explain(call.inputs)
        return plan

    with mk.patch() as patch, mock.patch.object(plans, "find", observed):
        _run(model, tokens)
        if not seen:
            raise CommandError(f"this model has no layer that the patch changes. It has:\n{patch}")
    return seen.get(False, seen[True]), seen[True]


def _run(model: Any, tokens: list[int]) -> _Pass:
    mx = namespace("mlx")
    cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)
    logits, seconds = [], []
    for part in [tokens[:-_DECODE_STEPS], *([token] for token in tokens[-_DECODE_STEPS:])]:
        start = time.perf_counter()
        last = model(mx.array([part]), cache=cache)[0, -1].astype(mx.float32)
        mx.eval(last, [layer.state for layer in cache])
        seconds.append(time.perf_counter() - start)
        logits.append(np.array(last))
    return _Pass(np.stack(logits), seconds[0], statistics.median(seconds[1:]))
