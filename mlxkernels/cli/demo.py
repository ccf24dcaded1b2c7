"""Run real text through mlx-lm's Qwen3.5, stock and patched, and compare."""

import argparse
import contextlib
import importlib
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mlxkernels as mk
from mlxkernels.bench import example, generation
from mlxkernels.cli.arguments import CommandError, positive, require_library
from mlxkernels.core.arrays import HostArray, namespace
from mlxkernels.ops.linear import declaration as linear
from mlxkernels.runtime import plans

_ROUNDS = 3
_SECONDS_EACH = 3.0  # a side that has used so much takes no further round
_DECODE_STEPS = 4
_ANSWER_TOKENS = 24
_TOKENS = 512
_MAX_TOKENS = 8192  # off Metal, stock mlx-lm holds a state for every token
_STOCK_TOKENS_ON_A_CPU = 32  # at a real width, it reads only a few in a second
_LAYERS = 4  # three with the gated delta rule, and one with attention
# A 16-bit model turns any change of rounding into differences of a few percent.
_TOLERANCE = 0.1


class _Pass(NamedTuple):
    logits: HostArray  # of each decoded token
    prefill_seconds: float
    decode_seconds: float  # for one token


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="an mlx-lm checkpoint: a folder or a Hugging Face name")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's own manual)")
    add("--tokens", type=positive, default=_TOKENS, help=f"prompt length (default {_TOKENS})")
    add("--prompt", help="let the checkpoint answer this, stock and patched")


def run(arguments: argparse.Namespace) -> int:
    require_library("mlx_lm")
    length = arguments.tokens
    if length > _MAX_TOKENS:
        raise CommandError(f"--tokens is {length}; the demo takes up to {_MAX_TOKENS}.")
    if arguments.prompt is not None:
        return _talk(arguments)
    text = _read(arguments.text)
    if arguments.model:
        model, tokenizer = _load(arguments.model)
        tokens = tokenizer.encode(text)[: length + _DECODE_STEPS]
    else:
        model, tokens = None, list(text.encode())[: length + _DECODE_STEPS]
    if len(tokens) <= _DECODE_STEPS:
        raise CommandError(f"the text has {len(tokens)} tokens; {_DECODE_STEPS + 1} are needed.")
    model = _build() if model is None else model
    source = arguments.text or "the Python language reference"
    print(f"Text:      {source}: {len(tokens) - _DECODE_STEPS} tokens, then {_DECODE_STEPS} singly")
    print(f"Device:    {mk.device.current('mlx')}", flush=True)
    prefill, decode = _backends(model, tokens)
    print(f"Back end:  prefill {prefill}\n           decode  {decode}", flush=True)
    if not _is_on_a_cpu() or len(tokens) - _DECODE_STEPS <= _STOCK_TOKENS_ON_A_CPU:
        return _compare(model, tokens)
    print(f"Compared:  on the first {_STOCK_TOKENS_ON_A_CPU} tokens, since stock is slow on a CPU")
    status = _compare(model, tokens[: _STOCK_TOKENS_ON_A_CPU + _DECODE_STEPS])
    with mk.patch():
        rate = (len(tokens) - _DECODE_STEPS) / _run(model, tokens).prefill_seconds
    print(f"Patched:   the whole prompt is read at {rate:.0f} tokens a second")
    return status


def _is_on_a_cpu() -> bool:
    return mk.device.current("mlx").platform == "cpu"


def _compare(model: Any, tokens: list[int]) -> int:
    # A first pass compiles kernels, also stock mlx-lm's, so neither side's is timed. On a CPU
    # stock's do not depend on the length.
    _run(model, tokens[:2] if _is_on_a_cpu() else tokens)
    with mk.patch():
        _run(model, tokens)

    stock, patched = list[_Pass](), list[_Pass]()
    for _ in range(_ROUNDS):
        if sum(one.prefill_seconds for one in stock) < _SECONDS_EACH:
            stock.append(_run(model, tokens))
        with mk.patch():
            patched.append(_run(model, tokens))

    ours, theirs = patched[0].logits, stock[0].logits
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    same = int((ours.argmax(-1) == theirs.argmax(-1)).sum())
    print(
        f"Agreement: logits within {error:.1e} (relative RMS; up to {_TOLERANCE:g} passes); "
        f"{same} of {len(ours)} top tokens"
    )
    for title, field in (("Prefill:", "prefill_seconds"), ("Decode:", "decode_seconds")):
        before, after = (
            statistics.median(getattr(one, field) for one in passes) * 1e3
            for passes in (stock, patched)
        )
        print(
            f"{title:10} stock {before:.1f} ms, patched {after:.1f} ms: "
            f"speed-up {before / after:.2f}x for the whole model"
        )
    return 0 if error < _TOLERANCE else 1


def _talk(arguments: argparse.Namespace) -> int:
    has_other_text = arguments.text or arguments.tokens != _TOKENS
    if not arguments.model or has_other_text or not arguments.prompt:
        raise CommandError("--prompt needs some words and a --model, and no --text or --tokens.")
    (model, tokenizer), prompt = _load(arguments.model), arguments.prompt
    if tokenizer.chat_template:
        message = {"role": "user", "content": prompt}
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True)
    generate = importlib.import_module("mlx_lm").stream_generate
    for title, context in (("Patched:", mk.patch), ("Stock:", contextlib.nullcontext)):
        with context():
            generation.generate(model, [0, 0], 1)  # this compiles the kernels
            print(f"{title:10} ", end="", flush=True)
            for piece in generate(model, tokenizer, prompt, max_tokens=_ANSWER_TOKENS):
                print(piece.text, end="", flush=True)
        speeds = f"{piece.prompt_tps:.1f} tokens a second read, {piece.generation_tps:.1f} written"
        print(f"\n{'':10} {speeds}")
    print(
        "In 16 bits the two round differently, so they may part where two tokens are almost tied."
    )
    return 0


def _read(path: Path | None) -> str:
    if path is None:
        return example.text()
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text: {error}") from error
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error


def _build() -> Any:
    print(f"Model:     Qwen3.5-0.8B's shape at 4 bits, cut to {_LAYERS} layers; RANDOM weights")
    return example.real_qwen(_LAYERS, quantized=True)


def _load(name: str) -> tuple[Any, Any]:
    try:
        loaded = generation.load(name)
    except ValueError as error:
        raise CommandError(str(error)) from error
    print(f"Model:     {name}")
    return loaded


def _backends(model: Any, tokens: list[int]) -> tuple[mk.Explanation, mk.Explanation]:
    """Where the model's recurrence runs, or else its products, in prefill and in decoding."""
    recurrences, products = dict[bool, mk.Explanation](), dict[bool, mk.Explanation]()
    with mk.patch() as patch, plans.watched() as found:
        _run(model, tokens)
        for plan, inputs in found:
            # The last such op of a layer is its recurrence, or a fused kernel that holds it.
            if (op := plan.signature.op).states or op is linear.OP:
                seen = recurrences if op.states else products
                seen[plan.signature.mean_length == 1] = plan.explain(inputs)
        if not (seen := recurrences or products):
            raise CommandError(f"this model has no layer that the patch changes. It has:\n{patch}")
    return seen.get(False, seen[True]), seen[True]


def _run(model: Any, tokens: list[int]) -> _Pass:
    """As in mlx-lm, the prompt only fills the cache, and each later token also gives logits."""
    mx, length = namespace("mlx"), max(len(tokens) - _DECODE_STEPS, 1)
    cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)
    start = time.perf_counter()
    model(mx.array([tokens[:length]]), cache=cache)
    mx.eval([layer.state for layer in cache])
    prefill_seconds, logits, seconds = time.perf_counter() - start, [], []
    for token in tokens[length:]:
        start = time.perf_counter()
        last = model(mx.array([[token]]), cache=cache)[0, -1]
        mx.eval(last, [layer.state for layer in cache])
        seconds.append(time.perf_counter() - start)
        logits.append(np.array(last.astype(mx.float32)))
    return _Pass(np.stack(logits), prefill_seconds, statistics.median(seconds))
