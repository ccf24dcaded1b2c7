"""Merge an mlx-lm or PEFT adapter into its base model."""

import argparse

import mlxkernels as mk
from mlxkernels.cli.arguments import CommandError
from mlxkernels.merging.gguf import VARIABLE


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("base", metavar="BASE", help="a folder or a Hugging Face name")
    add("adapter", metavar="ADAPTER", help="a folder or a Hugging Face name")
    add("out", metavar="OUT", help="the folder to make")
    add("--requantize", action="store_true", help="keep a quantized base quantized")
    add("--gguf", action="store_true", help="also run llama.cpp's converter")
    add("--llama-cpp", metavar="PATH", help=f"that converter or its folder (default: ${VARIABLE})")
    add("--force", action="store_true", help="replace OUT if it is a model folder")


def run(arguments: argparse.Namespace) -> int:
    options = {
        name: getattr(arguments, name) for name in ("requantize", "gguf", "llama_cpp", "force")
    }
    try:
        print(mk.merge_adapter(arguments.base, arguments.adapter, arguments.out, **options))
    except mk.MergeError as error:
        raise CommandError(error.cause) from None
    return 0
