"""Reads the `tuning.json` of release 0.1.0: the fastest variants, by kind of call and length."""

import functools
import json
import math
import os
from pathlib import Path
from typing import NamedTuple

import platformdirs

from mlxkernels.core import hardware
from mlxkernels.core.errors import warn_once
from mlxkernels.core.kernel import STOCK, AnySignature
from mlxkernels.core.op import Role

_FORMAT = 1


class Winner(NamedTuple):
    tokens: int
    variants: tuple[str, ...]  # our fastest comes last, after the upstream kernel if that beat it


def path() -> Path:
    if named := os.environ.get("MLXKERNELS_TUNING"):
        return Path(named).expanduser()
    return platformdirs.user_data_path("mlxkernels") / "tuning.json"


def _key(backend: str, signature: AnySignature) -> str:
    """The name under which the file lists this kind of call."""
    op, specs = signature.op, signature.specs
    bits = "float32" if op.first(specs, Role.TOKENS).dtype == "float32" else "16-bit"
    place = "cuda" if signature.platform == "cuda" else backend  # not to follow a CPU's times
    words = [place, op.name, bits, *op.tuning_words(specs)]
    if signature.direction == "backward":
        words.append("backward")
    return " ".join(words)


def winner(backend: str | None, signature: AnySignature) -> Winner | None:
    """The fastest variant at the timed length that is nearest to this call's, if any was timed."""
    # A JAX program may be lowered for any device, so it follows no one chip's times.
    if backend is None or (signature.traced and signature.kind == "jax"):
        return None
    length = max(signature.mean_length, 1)
    timed = table().get(_key(backend, signature), [])
    return min(timed, key=lambda x: abs(math.log(x.tokens / length)), default=None)


@functools.cache
def table() -> dict[str, list[Winner]]:
    """The saved winners. The file is read once in a process."""
    file = path()
    try:
        content = json.loads(file.read_bytes())
        if content["format"] != _FORMAT:
            raise ValueError(f"its format is {content['format']}, not {_FORMAT}")
        if content["chip"] != hardware.mlx_chip():
            raise ValueError(f"it was made on {content['chip']}, not on {hardware.mlx_chip()}")
        return {name: list(map(_from_row, rows)) for name, rows in content["winners"].items()}
    except FileNotFoundError:
        pass
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = error if type(error) is ValueError else f"it is damaged ({error!r})"
        warn_once(f"Ignoring {file}: {cause}. It may be deleted.")
    return {}


def _from_row(row: dict[str, object]) -> Winner:
    match row["tokens"], row["variant"], row["stock_is_faster"]:
        case int(tokens), str(variant), bool(stock) if 0 < tokens < 2**31:
            return Winner(tokens, (STOCK, variant) if stock else (variant,))
    raise TypeError(row)
