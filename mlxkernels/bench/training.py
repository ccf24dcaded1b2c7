"""Fine-tuning at a real width: the blockwise loss beside mlx-lm's, and packing beside padding.

Both sides of each comparison run under the patch, so that only the one thing differs.
"""

import copy
import functools
import importlib
import inspect
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from rich.console import Console

from mlxkernels.bench import example, generation, harness
from mlxkernels.bench.harness import Row, Settings, Suite, Wrong, note, require
from mlxkernels.core.arrays import Array, HostArray, namespace
from mlxkernels.lm import patch
from mlxkernels.lm.training import batches, head_loss, packed_model
from mlxkernels.ops.common.samples import relative_error

_CHECKED_TOKENS = 8
_ROWS = 4  # in a batch
_TOLERANCE = 0.02  # a gradient in bfloat16, or the loss of bfloat16 logits


def _rows(settings: Settings, rounds: int) -> list[Row]:
    require("mlx_lm")
    sizes = settings.sizes
    example.check_sizes("training", sizes)
    tokens = max(settings.tokens, default=4096)
    if len(settings.tokens) > 1:
        raise ValueError("the training suite takes one length.")
    if not (_CHECKED_TOKENS <= tokens <= 8192 and 64 <= sizes["row"] <= 2048):
        raise ValueError("the training suite takes 8 to 8192 tokens, and rows of 64 to 2048.")
    with patch():
        rows: list[Row] = []
        for title in ("bfloat16", "4 bits"):
            model = example.real_qwen(sizes["layers"], title == "4 bits", sizes["words"])
            note(f"measuring the loss in {title}")
            rows += _loss_rows(title, model.language_model.model.embed_tokens, tokens)
            note(f"timing LoRA steps in {title}")
            rows.append(_step_row(title, model, sizes["row"], rounds))
        note("timing padded and packed batches")
        return [*rows, _packing_row(model, sizes["row"], sizes["examples"])]


def _row(name: str, unit: str, baseline: float, ours: float) -> Row:
    return {"name": name, "unit": unit, "baseline": baseline, "ours": ours}


def _loss_rows(title: str, head: Any, tokens: int) -> Iterator[Row]:
    mx, losses = namespace("mlx"), importlib.import_module("mlx.nn.losses")
    random, words = np.random.default_rng(0), len(head["weight"])
    hidden = mx.array(random.standard_normal((1, tokens, 1024), np.float32) * 3).astype(mx.bfloat16)
    targets = mx.array(random.integers(words, size=(1, tokens)).astype(np.int32))
    mx.eval(hidden, targets)
    expected = _in_float64(head, hidden[0, :_CHECKED_TOKENS], targets[0, :_CHECKED_TOKENS])
    head.freeze()

    def measure(losses_of: Callable[[Array], Array]) -> tuple[float, float, list[float]]:
        mx.clear_cache()
        mx.reset_peak_memory()
        before, start = mx.get_active_memory(), time.perf_counter()
        (_, found), gradient = mx.value_and_grad(lambda x: ((y := losses_of(x)).sum(), y))(hidden)
        mx.eval(found, gradient)
        seconds, peak = time.perf_counter() - start, mx.get_peak_memory() - before
        got = (np.array(x[0, :_CHECKED_TOKENS].astype(mx.float32)) for x in (found, gradient))
        errors = list(map(relative_error, got, expected))
        if not max(errors) < _TOLERANCE:
            raise Wrong(f"a loss or its gradient is off by {max(errors):.1e}")
        return peak / 2**20, seconds, errors

    stock = measure(lambda x: losses.cross_entropy(head.as_linear(x), targets))
    ours = measure(lambda x: head_loss.Product(head, x).losses(targets))
    name = f"{title}: the loss of {tokens} tokens"
    yield _row(name, "MiB", stock[0], ours[0])
    yield _row(name, "seconds", stock[1], ours[1])
    yield _row(f"{title}: that loss against float64", "error", stock[2][0], ours[2][0])
    yield _row(f"{title}: its gradient, likewise", "error", stock[2][1], ours[2][1])


def _in_float64(head: Any, hidden: Array, targets: Array) -> list[HostArray]:
    """The losses of a few tokens, and their gradients. The head is widened a piece at a time."""
    mx, words = namespace("mlx"), len(head["weight"])
    wide = copy.deepcopy(head)
    wide.set_dtype(mx.float32)

    def pieces() -> Iterator[tuple[slice, HostArray]]:
        for start in range(0, words, 8192):
            stop = min(start + 8192, words)
            yield slice(start, stop), np.array(wide(mx.arange(start, stop)), np.float64)

    x, chosen = np.array(hidden.astype(mx.float32), np.float64), np.array(targets)
    logits = np.concatenate([x @ rows.T for _, rows in pieces()], axis=1)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    signal = np.exp(logprobs) - (np.arange(words) == chosen[:, None])
    gradient = np.sum([signal[:, columns] @ rows for columns, rows in pieces()], axis=0)
    return [-logprobs[np.arange(len(x)), chosen], gradient]


def _median_seconds(runs: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """They take turns. Each has been run before, so that its kernels are compiled."""
    timed = [functools.partial(harness.seconds_of, run) for run in runs]
    return list(map(statistics.median, harness.in_turns(timed, rounds)))


def _step_row(title: str, model: Any, length: int, rounds: int) -> Row:
    mx, loss = namespace("mlx"), importlib.import_module(head_loss.TRAINER).default_loss
    batch = mx.array([list(example.text().encode())[: length + 1]]), mx.array([[0, length]])
    stock, ours = (
        functools.partial(generation.lora_trainer(model, function), *batch)
        for function in (inspect.unwrap(loss), loss)
    )
    _require_alike(stock(), ours())
    seconds = _median_seconds([stock, ours], rounds)
    return _row(f"{title}: a LoRA step of {length} tokens", "seconds", *seconds)


def _require_alike(expected: float, got: float) -> None:
    if not abs(got - expected) < _TOLERANCE * expected:
        raise Wrong(f"the two sides have losses of {expected:.3f} and {got:.3f}")


class _Records(list[dict[str, Any]]):
    """Stands for mlx-lm's `ChatDataset`, with examples that need no tokenizer."""

    def process(self, record: dict[str, Any]) -> Any:
        return record["messages"]


def _chats(count: int, longest: int) -> list[tuple[list[int], int]]:
    """Examples whose lengths are log-normal, around a quarter of the longest."""
    random, text = np.random.default_rng(0), list(example.text().encode())
    lengths = np.clip(random.lognormal(np.log(longest / 4), 0.8, count), 8, longest).astype(int)
    starts = random.integers(len(text) - longest, size=count)
    return [
        (text[start : start + length], 0) for start, length in zip(starts, lengths, strict=True)
    ]


def _packing_row(model: Any, length: int, count: int) -> Row:
    """One pass over the same examples, in the form in which mlx-lm holds a chat file."""
    trainer, datasets = map(importlib.import_module, (head_loss.TRAINER, "mlx_lm.tuner.datasets"))
    chats = _chats(max(count // _ROWS, 1) * _ROWS, length)
    sides = [
        (trainer.default_loss, trainer.iterate_batches),
        (packed_model.loss, batches.packed_batches),
    ]

    def one_pass(step: Callable[..., float], iterate: Callable[..., Any], size: int) -> list[float]:
        records = _Records([{"messages": chat} for chat in chats[:size]])
        all_batches = iterate(datasets.CacheDataset(records), _ROWS, length, seed=0)
        return [step(*batch) for batch in all_batches]

    with packed_model.hooks():
        passes = [
            functools.partial(one_pass, generation.lora_trainer(model, loss), iterate)
            for loss, iterate in sides
        ]
        # Only a first step's loss can be compared: after it, the two sides train on other batches.
        (padded,), (packed,) = (run(_ROWS) for run in passes)
        _require_alike(padded, packed)
        whole_passes = [functools.partial(run, len(chats)) for run in passes]
        for run in whole_passes:
            run()  # MLX compiles a step for each shape, and padded batches have many
        seconds = _median_seconds(whole_passes, 1)
    tokens = sum(len(tokens) - 1 for tokens, _ in chats)
    name = f"4 bits: {len(chats)} chats, padded or packed"
    return _row(name, "tokens/s", *(tokens / x for x in seconds))


def _rounded(figure: float) -> str:
    if figure < 0.01:
        return f"{figure:.1e}"
    return f"{figure:.3g}" if figure < 100 else f"{figure:,.0f}"


def _show(rows: list[Row], console: Console) -> None:
    cells = []
    for row in rows:
        figures = row["baseline"], row["ours"], row["ours"] / row["baseline"]
        cells.append([row["name"], row["unit"], *map(_rounded, figures)])
    harness.show_table(console, ["", "", "mlx-lm", "ours", "ratio"], cells)
    console.print()


SUITE = Suite(
    {"layers": 4, "words": 248320, "row": 512, "examples": 32}, rows=_rows, show_rows=_show
)
