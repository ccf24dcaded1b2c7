"""Calls a function of `mk.compat` on one library's arrays, and compares the results."""

import pytest

from tests.support import arrays
from tests.support.oracle import relative_rms

every_kind = pytest.mark.parametrize("kind", arrays.TYPES)


def run(function, kind, **arguments):
    results = function(**arrays.all_to(kind, arguments))
    return [arrays.to_numpy(x) for x in (results if isinstance(results, tuple) else [results])]


def assert_close(results, expected):
    for got, want in zip(results, expected, strict=True):
        assert relative_rms(got, want) < 1e-5
