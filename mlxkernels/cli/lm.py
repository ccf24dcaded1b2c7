"""Run any mlx-lm command with the patch applied, as in `mlxkernels lm lora --train ...`."""

import argparse
import importlib
import sys
from unittest import mock

import mlxkernels as mk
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
    with patch, mock.patch.object(sys, "argv", argv):
        try:
            importlib.import_module("mlx_lm.cli").main()
        except ValueError as error:
            if "requires a subcommand" not in str(error):
                raise
            raise CommandError(f"mlx-lm has no {arguments.subcommand!r}: {error}") from None
    return 0
