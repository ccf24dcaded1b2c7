"""Times the ways to run a model's step on Metal, while that model generates.

The measure is the time from one call of the model to the next, which is what its user feels: the
host and the GPU overlap as they always do. No step is run for the race's sake.
"""

import enum
import statistics
from collections.abc import Hashable
from time import perf_counter

from mlxkernels.core import environment
from mlxkernels.runtime import autotune

_STEPS = 12  # in each way
_WARMING_UP = 5  # of them run before the recording, or overlap with another way's
_PATIENCE = 16  # after so many steps of other kinds, the race starts anew on one of those


class Way(enum.Enum):
    FUSED = "compiled and fused"
    COMPILED = "compiled"
    IN_PYTHON = "in Python"


class Race:
    def __init__(self) -> None:
        self.winner: Way | None = None
        self.typical: dict[Way, float] = {}  # the seconds of a step, once there is a winner
        self._key: Hashable = None
        self._others = 0  # steps in a row with another key
        self._running: Way | None = None
        self._since = 0.0
        self._seconds: dict[Way, list[float]] = {}

    def way_of(self, key: Hashable) -> Way:
        """How to run the step that begins now. Only steps with one `key` are compared."""
        if self.winner is not None or not environment.autotune_enabled():
            return self.winner or Way.FUSED
        if self._running is not None:
            self._seconds[self._running].append(perf_counter() - self._since)
            self._running = None
        if key != self._key:
            self._others += 1
            if self._key is not None and self._others <= _PATIENCE:
                return Way.FUSED
            self._key, self._seconds = key, {way: [] for way in Way}
        for way, seconds in self._seconds.items():
            if len(seconds) < _STEPS:
                self._running, self._since, self._others = way, perf_counter(), 0
                return way
        self.typical = {way: statistics.median(x[_WARMING_UP:]) for way, x in self._seconds.items()}
        self.winner = autotune.fastest(self.typical)
        return self.winner
