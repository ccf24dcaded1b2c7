"""What `mlxkernels tune` found on this chip: the fastest variants, by kind of call and length."""

import functools
import json
import math
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import platformdirs

from mlxkernels import _arrays, device
from mlxkernels._call import Call
from mlxkernels._errors import warn_once
from mlxkernels._math.inputs import mean_length

_FORMAT = 1


class Winner(NamedTuple):
    tokens: int
    variant: str
    stock_is_faster: bool


Table = dict[str, list[Winner]]


def path() -> Path:
    named = os.environ.get("MLXKERNELS_TUNING")
    return (
        Path(named).expanduser()
        if named
        else platformdirs.user_data_path("mlxkernels") / "tuning.json"
    )


def chip() -> str:
    """Without JAX, which would open any GPU."""
    return device.current(
        _arrays.namespace("numpy").empty(0) if _arrays.missing("mlx") else "mlx"
    ).name


def key(backend: str, call: Call) -> str:
    bits = "float32" if _arrays.dtype_name(call.inputs[0]) == "float32" else "16-bit"
    words = (
        backend,
        call.op,
        bits,
        "per-key" * getattr(call.inputs, "per_key", False),
        "backward" * bool(call.cotangents),
    )
    return " ".join(filter(None, words))


def winner(backend: str, call: Call) -> Winner | None:
    """At the timed length that is nearest to this call's."""
    if not (known := table()) or not call.is_recurrent:
        return None
    length = max(mean_length(call.inputs), 1)
    timed = known.get(key(backend, call), [])
    return min(timed, key=lambda x: abs(math.log(x.tokens / length)), default=None)


@functools.cache
def table() -> Table:
    """Read once in a process."""
    file = path()
    try:
        content = json.loads(file.read_bytes())
        if content["format"] != _FORMAT:
            raise ValueError(f"its format is {content['format']}, not {_FORMAT}")
        if content["chip"] != chip():
            raise ValueError(f"it was made on {content['chip']}, not on {chip()}")
        return {name: list(map(_checked, rows)) for name, rows in content["winners"].items()}
    except FileNotFoundError:
        pass
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = error if type(error) is ValueError else f"it is damaged ({error!r})"
        warn_once(f"Ignoring {file}: {cause}. `mlxkernels tune` writes a new one.")
    return {}


def _checked(row: dict[str, object]) -> Winner:
    match [row[name] for name in Winner._fields]:
        case [int(tokens), str(variant), bool(stock)] if 0 < tokens < 2**31:
            return Winner(tokens, variant, stock)
    raise TypeError(row)


def save(winners: Table) -> Path:
    rows = {name: [x._asdict() for x in timed] for name, timed in winners.items()}
    file = path()
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        partial = Path(scratch, file.name)
        partial.write_text(
            json.dumps({"format": _FORMAT, "chip": chip(), "winners": rows}, indent=1)
        )
        partial.replace(file)
    table.cache_clear()
    return file
