"""Prompt lookup beside plain decoding, on a pretrained model: on copying, editing and free text."""

import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console

from mlxkernels.bench import example, generation
from mlxkernels.bench.harness import Row, Settings, Skip, Suite, require, show_table
from mlxkernels.core.arrays import namespace
from mlxkernels.lm import patch, speculate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_STEPS = 4096
_PASSAGE_WORDS, _OPENING_WORDS = 170, 8


def editing_task(words: Sequence[str]) -> tuple[str, str]:
    """A request to correct a passage, and the opening of its answer."""
    misspelt = " ".join(x + x[-1] if i % 20 == 19 else x for i, x in enumerate(words))
    return f"Correct the spelling of this text.\n\n{misspelt}", " ".join(words[:_OPENING_WORDS])


def _tasks(tokenizer: Any) -> Iterator[tuple[str, list[int]]]:
    """The answers to the first two are begun, since a small model would rather chat than copy."""

    def prompt(request: str, opening: str = "") -> list[int]:
        if tokenizer.chat_template:
            message = {"role": "user", "content": request}
            request = tokenizer.apply_chat_template(
                [message], add_generation_prompt=True, tokenize=False
            )
        return tokenizer.encode(request + opening, add_special_tokens=False)

    words = example.text().split()[:_PASSAGE_WORDS]
    passage, opening = " ".join(words), " ".join(words[:_OPENING_WORDS])
    yield "copying", prompt(f"Repeat this text exactly.\n\n{passage}", opening)
    yield "editing", prompt(*editing_task(words))
    yield "free text", prompt("Write a story about a lighthouse keeper and a storm.")


def _timed(steps: Iterator[Sequence[Any]]) -> tuple[list[Sequence[Any]], float]:
    """The steps, and how many came in a second after the first."""
    found = [next(steps)]
    start = time.perf_counter()
    found += steps
    namespace("mlx").synchronize()
    return found, (len(found) - 1) / (time.perf_counter() - start)


def _rows(settings: Settings, rounds: int) -> list[Row]:
    require("mlx_lm")
    if not 2 <= (steps := settings.sizes["answer"]) <= _MOST_STEPS:
        raise ValueError(f"the speculation suite takes answers of 2 to {_MOST_STEPS} tokens.")
    try:
        model, tokenizer = generation.load(settings.model or MODEL)
    except ValueError as error:
        raise Skip(str(error)) from None
    loops = importlib.import_module("mlx_lm.generate").generate_step, speculate
    with patch():
        return [
            {"name": name, **_compare(loops, model, prompt, steps, rounds)}
            for name, prompt in _tasks(tokenizer)
        ]


def _compare(
    loops: Sequence[Callable[..., Any]], model: Any, prompt: list[int], steps: int, rounds: int
) -> Row:
    """The two take turns, after one that compiles their kernels."""
    tokens = namespace("mlx").array(prompt)
    _, *turns = (
        [_timed(loop(tokens, model, max_tokens=steps)) for loop in loops] for _ in range(rounds + 1)
    )
    answers = {tuple(step[0] for step in found) for turn in turns for found, _ in turn}
    return {
        "same_tokens": len(answers) == 1,
        "plain": statistics.median(plain[1] for plain, _ in turns),
        "lookup": statistics.median(ours[1] for _, ours in turns),
        "speed_up": statistics.median(ours[1] / plain[1] for plain, ours in turns),
        "from_drafts": statistics.mean(step[2] for _, ours in turns for step in ours[0]),
    }


def _show(rows: list[Row], console: Console) -> None:
    cells = []
    for row in rows:
        speeds = f"{row['plain']:.1f}", f"{row['lookup']:.1f}", f"{row['speed_up']:.2f}x"
        same = "yes" if row["same_tokens"] else "NO"
        cells.append([row["name"], *speeds, f"{row['from_drafts']:.0%}", same])
    headings = ["", "plain, tokens/s", "lookup", "speed-up", "from drafts", "same tokens"]
    show_table(console, headings, cells)


SUITE = Suite({"answer": 160}, rows=_rows, show_rows=_show)
