"""Merge an mlx-lm or PEFT adapter into its base model."""

import argparse
import shlex

import mlxkernels as mk
from mlxkernels.cli.arguments import CommandError
from mlxkernels.merging.gguf import PYTHON_VARIABLE, VARIABLE


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("base", metavar="BASE", help="a folder, or OWNER/NAME[/SUBFOLDER][@REVISION] on the hub")
    add("adapter", metavar="ADAPTER", help="a folder, or such a name")
    add("out", metavar="OUT", help="the folder to make")
    add("--requantize", action="store_true", help="keep a quantized base quantized")
    add("--gguf", action="store_true", help="also run llama.cpp's converter")
    add("--llama-cpp", metavar="PATH", help=f"that converter or its folder (default: ${VARIABLE})")
    add("--force", action="store_true", help="replace OUT if it is a model folder")
    add(
        "--llama-cpp-python",
        metavar="PYTHON",
        help=f"the Python that runs the converter (default: ${PYTHON_VARIABLE}, or this one)",
    )
    add(
        "--gguf-flags",
        type=shlex.split,
        default=(),
        metavar="FLAGS",
        help='more for the converter, as in --gguf-flags="--outtype q8_0"',
    )


def run(arguments: argparse.Namespace) -> int:
    names = "requantize", "gguf", "llama_cpp", "force", "llama_cpp_python", "gguf_flags"
    options = {name: getattr(arguments, name) for name in names}
    try:
        print(mk.merge_adapter(arguments.base, arguments.adapter, arguments.out, **options))
    except mk.MergeError as error:
        raise CommandError(error.cause) from None
    return 0
