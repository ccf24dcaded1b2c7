"""Time the gated delta rule beside every installed peer."""

import argparse
import json

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from mlxkernels._validate import ACTIVATIONS
from mlxkernels.bench import gated_delta, harness, limits, report
from mlxkernels.bench.gated_delta_workload import Shape
from mlxkernels.cli.arguments import CommandError, positive

_COPIES = 12  # of the inputs and outputs, across all contenders


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backward", action="store_true", help="time the forward and backward pass together")
    add(
        "--tokens",
        type=positive,
        nargs="+",
        metavar="T",
        help="default: 1 1024 10240, or 1024 backward",
    )
    add("--batch", type=positive, default=1, metavar="B")
    add("--heads", type=positive, nargs=2, default=[16, 32], metavar=("HK", "HV"))
    add("--head-size", type=positive, nargs=2, default=[128, 128], metavar=("DK", "DV"))
    add("--dtype", choices=ACTIVATIONS, default="float32")
    add("--per-key", action="store_true", help="a decay for each key channel")
    add("--rounds", type=positive, default=15, help="turns for each contender (default 15)")
    add("--only", nargs="+", default=[], metavar="WORD", help="contenders with one in their name")
    add("--json", action="store_true", help="print the results as JSON")


def run(arguments: argparse.Namespace) -> int:
    (Hk, Hv), (Dk, Dv) = arguments.heads, arguments.head_size
    lengths = sorted({*(arguments.tokens or ([1024] if arguments.backward else [1, 1024, 10240]))})
    shape = Shape(
        arguments.batch, Hk, Hv, Dk, Dv, arguments.dtype, arguments.per_key, arguments.backward
    )
    _check(shape, lengths)
    cases = [gated_delta.case(shape, tokens, arguments.only) for tokens in lengths]
    if not cases[0].contenders:
        raise CommandError(f"no contender has {' or '.join(arguments.only)} in its name.")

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

        results = harness.measure(cases, arguments.rounds, progress)

    summary = report.summarise({"op": "gated_delta_update", **shape._asdict()}, results)
    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        report.show(summary, Console(highlight=False, markup=False, soft_wrap=True))
    return int(any(result.contender.ours and result.status == "wrong" for result in results))


def _check(shape: Shape, lengths: list[int]) -> None:
    B, Hk, Hv, Dk, Dv = shape[:5]
    if Hv % Hk:
        raise CommandError(f"--heads: {Hv} value heads are not a multiple of {Hk} key heads.")
    token = 2 * Hk * Dk + 2 * Hv * Dv + shape.per_key * Hv * Dk
    needed = (
        _COPIES
        * (1 + shape.backward)
        * 4
        * B
        * sum(max(T, 64) * token + 2 * Hv * Dk * Dv for T in lengths)
    )
    memory = limits.physical_bytes()
    if needed > memory:
        raise CommandError(
            f"these sizes need about {needed / 2**30:.0f} GiB, and this machine has "
            f"{memory / 2**30:.0f}. Give smaller --tokens or --batch."
        )
