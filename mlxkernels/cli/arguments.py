"""What the subcommands share."""

import argparse
import importlib


class CommandError(Exception):
    """Something that the user can mend. It is printed without a traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def require_mlx_lm() -> None:
    try:
        importlib.import_module("mlx_lm")
    except ImportError as error:
        raise CommandError(
            f'mlx-lm cannot be imported ({error}). In a clone, run: pip install ".[cpu,lm]"'
        ) from error
