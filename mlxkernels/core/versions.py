"""The releases of other libraries on which the test suite has passed. Newer ones are allowed."""

import contextlib
import functools
import importlib.metadata
import sys
from pathlib import Path

TESTED = {
    "mlx": ("0.32.5", "0.33.0"),
    "mlx-lm": ("0.32.0", "0.32.1", "0.32.2"),
    "mlx-vlm": ("0.8.6",),
}


@functools.cache
def installed(*packages: str) -> dict[str, str]:
    """The version of each of these packages that is installed."""
    found = {}
    for name in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def is_tested(package: str) -> bool:
    """Whether this imported package is such a release, and not a checkout that has its number."""
    return _is_tested(package, sys.modules[package].__file__)


@functools.cache
def _is_tested(package: str, file: str) -> bool:
    try:
        found = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        return False
    is_that_one = Path(str(found.locate_file(package))) == Path(file).parent
    is_from_an_index = found.read_text("direct_url.json") is None
    return is_that_one and is_from_an_index and found.version in TESTED[package.replace("_", "-")]
