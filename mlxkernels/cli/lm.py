"""Run any mlx-lm command with the patch applied, as in `mlxkernels lm lora --train ...`."""

import argparse
import contextlib
import importlib
import sys
from unittest import mock

import mlxkernels as mk
from mlxkernels._arrays import namespace
from mlxkernels.cli.arguments import CommandError, positive, require_mlx_lm


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--snapshots",
        type=positive,
        default=0,
        metavar="N",
        help="recurrent states to keep for each prompt, for the server to resume from",
    )
    parser.add_argument("subcommand", help="generate, chat, lora, server, or another of mlx-lm's")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on as they are")


def run(arguments: argparse.Namespace) -> int:
    require_mlx_lm()
    argv = [f"mlxkernels lm {arguments.subcommand}", arguments.subcommand, *arguments.arguments]
    try:
        patch = mk.patch(snapshots=arguments.snapshots)
    except ValueError as error:
        raise CommandError(str(error)) from None
    with patch, mock.patch.object(sys, "argv", argv), contextlib.ExitStack() as stack:
        if arguments.subcommand == "lora" and _trains_faster_uncompiled():
            namespace("mlx").disable_compile()
            stack.callback(namespace("mlx").enable_compile)
        try:
            importlib.import_module("mlx_lm.cli").main()
        except ValueError as error:
            if "requires a subcommand" not in str(error):
                raise
            raise CommandError(f"mlx-lm has no {arguments.subcommand!r}: {error}") from None
    return 0


def _trains_faster_uncompiled() -> bool:
    """The trainer compiles its step, which would put the C++ kernels out of reach."""
    x = namespace("mlx").zeros((1, 1, 1, 1))
    return mk.explain(mk.gated_delta_update, x, x, x, x[0], x[0]).variant == "native"
