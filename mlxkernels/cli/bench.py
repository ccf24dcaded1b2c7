"""Time our kernels beside every installed peer."""

import argparse
import json
import shutil
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from mlxkernels.bench import (
    attention,
    harness,
    host,
    merge,
    model,
    recurrences,
    report,
    serving,
    speculation,
    training,
)
from mlxkernels.cli.arguments import CommandError, positive
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.lm.patching.flags import Default, DefaultText

_ROUNDS, _FEWER_ROUNDS = 15, {"model": 3, "speculation": 9, "training": 3, "serving": 3}
# For each flag, the suites that have no use for it.
_UNUSED_BY = {
    "tokens": {"speculation", "serving", "host", "merge"},
    "dtype": {"model", "speculation", "serving", "training", "host", "merge"},
    "only": {"speculation", "training", "host"},
}


def _suites() -> dict[str, harness.Suite]:
    others = {
        "model": model,
        "speculation": speculation,
        "training": training,
        "attention": attention,
        "serving": serving,
        "host": host,
        "merge": merge,
    }
    return recurrences.suites() | {name: module.SUITE for name, module in others.items()}


def configure(parser: argparse.ArgumentParser) -> None:
    add, suites = parser.add_argument, _suites()
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)} (default: all)")
    add("--backward", action="store_true", help="time the forward and backward pass together")
    add("--tokens", type=positive, nargs="+", default=[], metavar="T", help="the lengths to time")
    sizes = "; ".join(f"{name}: {_spelled(suite.sizes)}" for name, suite in suites.items())
    add("--size", type=_size, nargs="+", default=[], metavar="NAME=N", help=f"defaults are {sizes}")
    add("--model", help="for model, speculation and serving: a folder or a Hugging Face name")
    add(
        "--llama-bench",
        nargs="+",
        default=[],
        metavar="PROGRAM",
        help="for model: the peers, each a llama-bench of llama.cpp or of ik_llama.cpp",
    )
    add("--dtype", choices=ACTIVATIONS, default=DefaultText("float32"))
    add(
        "--rounds",
        type=positive,
        default=Default(_ROUNDS),
        help=f"turns for each contender (default: up to {_ROUNDS})",
    )
    add(
        "--only",
        nargs="+",
        default=[],
        metavar="WORD",
        help="contenders with one in their name; for `model` or `serving` alone, models",
    )
    add("--json", action="store_true", help="print a JSON list, with an entry for each suite")


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    return name, positive(value)


def _spelled(sizes: dict[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def run(arguments: argparse.Namespace) -> int:
    suites = _suites()
    fitting = [name for name in suites if suites[name].has_backward or not arguments.backward]
    names = arguments.suites or fitting
    if unknown := [name for name in names if name not in fitting]:
        choices = ", ".join(fitting)
        raise CommandError(f"there is no suite {unknown[0]!r} here; choose from {choices}.")
    sizes = {size for name in names for size in suites[name].sizes}
    if unknown := [size for size, _ in arguments.size if size not in sizes]:
        raise CommandError(f"--size: {' and '.join(names)} take no {unknown[0]!r}.")
    if arguments.model and not set(names) <= {"model", "speculation", "serving"}:
        raise CommandError("--model is for the suites model, speculation and serving.")
    if arguments.llama_bench and (arguments.model or "model" not in names):
        raise CommandError("--llama-bench is for the shapes of `bench model` alone.")
    if absent := [program for program in arguments.llama_bench if not shutil.which(program)]:
        raise CommandError(f"--llama-bench: {absent[0]} is no program.")
    if arguments.model and arguments.only and names == ["model"]:
        raise CommandError("--only has no effect on a --model.")
    if arguments.model and {"layers", "words"} & dict(arguments.size).keys():
        raise CommandError("--size: a --model has its own layers and words.")
    for flag, suites_without in _UNUSED_BY.items():
        value = getattr(arguments, flag)
        if value and not isinstance(value, DefaultText) and set(names) <= suites_without:
            raise CommandError(f"--{flag} has no effect on {' and '.join(names)}.")
    summaries = []
    for name in names:
        summaries.append(_measure(name, arguments))
        if not arguments.json:
            console = Console(highlight=False, markup=False, soft_wrap=True)
            report.show(summaries[-1], console)
            if "rows" in summaries[-1]:
                suites[name].show_rows(summaries[-1]["rows"], console)
    if arguments.json:
        print(json.dumps(summaries, indent=2))
    return int(any(map(_has_wrong_result, summaries)))


def _has_wrong_result(summary: dict[str, Any]) -> bool:
    """A peer's wrong result is shown, and is not our failure."""
    rows = summary.get("rows", [])
    ours = [row for row in summary["results"] if row["ours"]]
    ours += [row for row in rows if row["name"] == "patched"]
    tokens_differ = not all(row.get("same_tokens", True) for row in rows)
    return tokens_differ or any(row.get("status") == "wrong" for row in ours)


def _measure(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    suite, only = _suites()[name], arguments.only
    sizes = {size: dict(arguments.size).get(size, value) for size, value in suite.sizes.items()}
    if isinstance(rounds := arguments.rounds, Default):
        rounds = _FEWER_ROUNDS.get(name, _ROUNDS)
    settings = harness.Settings(
        sizes,
        sorted({*arguments.tokens}),
        str(arguments.dtype),
        arguments.backward,
        arguments.model,
        only if arguments.suites in (["model"], ["serving"]) else (),
        arguments.llama_bench,
    )
    try:
        cases = [case.only(only) for case in suite.cases(settings)]
        rows = None if suite.rows is None else suite.rows(settings, rounds)
    except harness.Skip as reason:
        if arguments.suites:
            raise CommandError(f"{name} cannot run: {reason}") from None
        return report.summarise({"suite": name}, [], {"skipped": str(reason)})
    except (ValueError, MemoryError, harness.Wrong) as error:
        raise CommandError(str(error)) from None
    if rows is not None:
        return report.summarise({"suite": name, **sizes}, [], {}) | {"rows": rows}
    if not any(case.contenders for case in cases):
        raise CommandError(f"no contender of {name} has {' or '.join(only)} in its name.")

    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # No background redraw: it would take a core from whatever is being timed.
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("", total=1.0)

        def progress(text: str, done: float) -> None:
            bar.update(task, description=text, completed=done, refresh=True)
            if not bar.console.is_terminal and text.startswith("checking"):
                bar.console.print(text, highlight=False)

        results = harness.measure(cases, rounds, progress)
    workload = {"suite": name, **sizes, "dtype": settings.dtype, "backward": settings.backward}
    return report.summarise(workload, results, {} if only else suite.facts(settings))
