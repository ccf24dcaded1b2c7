"""What the readers of both libraries' adapters share."""

import re
import sys

from mlxkernels.core.errors import MergeError
from mlxkernels.merging.tensors import Stored

# An unknown option that is set and is named like this is taken to change the mathematics.
MATHEMATICAL = re.compile(r"^use_|_config$|[ld]ora|alpha|rank|scal|layer")

_SAME_RUN = "Check that the adapter's config and tensors come from the same run."

Parts = dict[str, Stored]


def grouped(stored: Parts, pattern: re.Pattern[str]) -> tuple[dict[str, Parts], Parts]:
    """The adapter's own tensors by module, and all the others."""
    modules: dict[str, Parts] = {}
    for name, x in stored.items():
        if found := pattern.fullmatch(name):
            modules.setdefault(found[1], {})[found[2].removesuffix(".weight")] = x
    return modules, {name: x for name, x in stored.items() if not pattern.fullmatch(name)}


def require_parts(module: str, parts: Parts, *names: str) -> list[Stored]:
    if set(parts) != set(names):
        raise MergeError(
            f"{module} has {', '.join(parts)}; its config calls for {', '.join(names)}. {_SAME_RUN}"
        )
    return [parts[name] for name in names]


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise MergeError(f"the adapter's {name} is {value!r}; expected a number.")
    if not abs(value) <= sys.float_info.max:
        raise MergeError(f"the adapter's {name} is not a finite number.")
    return value


def misfit(module: str, parts: Parts, rank: object) -> MergeError:
    shapes = ", ".join(f"{name} {x.shape}" for name, x in parts.items())
    return MergeError(
        f"{module} has {shapes}, which do not fit each other at rank {rank}. {_SAME_RUN}"
    )
