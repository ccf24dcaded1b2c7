"""Run any mlx-vlm command with the patch applied, as in `mlxkernels vlm generate ...`."""

import argparse
import runpy

import mlxkernels as mk
from mlxkernels.cli import patched
from mlxkernels.cli.arguments import require_library
from mlxkernels.lm.patching.patch_targets import MLX_VLM


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subcommand", help="generate, chat, train, server, or another of mlx-vlm's")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on as they are")


def run(arguments: argparse.Namespace) -> int:
    require_library(MLX_VLM)
    with patched.as_command_of(MLX_VLM, mk.patch(), arguments.subcommand, arguments.arguments):
        runpy.run_module(MLX_VLM, run_name="__main__")
    return 0
