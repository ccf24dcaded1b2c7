"""What the subcommands share."""

import argparse
import importlib
import re


class CommandError(Exception):
    """Something that the user can mend. It is printed without a traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def byte_count(text: str) -> int:
    """As mlx-lm reads `--prompt-cache-bytes`."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([MG])B?)?", text.upper())
    if not found or (count := int(float(found[1]) * {"M": 1e6, "G": 1e9}.get(found[2], 1))) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no size, such as 500MB or 2GB")
    return count


def require_library(name: str) -> None:
    """`name` is "mlx_lm" or "mlx_vlm"."""
    try:
        importlib.import_module(name)
    except ImportError as error:
        title, extra = name.replace("_", "-"), name.removeprefix("mlx_")
        raise CommandError(
            f'{title} cannot be imported ({error}). In a clone, run: pip install ".[cpu,{extra}]"'
        ) from error
