"""Chooses how many drafts to make, from how many have been accepted and what steps have cost."""

import statistics
from collections import Counter, deque
from collections.abc import Sequence

MOST_DRAFTS = 7  # with the token before them, as many as a fused layer step takes
_COUNTS_IN_A_BATCH = (1, 3, 7)  # each number of rows and of tokens is recorded by itself
_PRIOR_WEIGHT = 2.0  # in drafts
_DECAY = 0.98  # of what has been seen, with each step. So a poor drafter is tried again
_LEAST_GAIN = 1.05
_SAMPLES = 7
_STALE_STEPS = 128  # without drafts, after which one sample of their cost is forgotten
_WARM_UP_STEPS = 2
_STEPS_TO_RECORD = 3  # the first steps of a new shape, which are slower than the rest


class Acceptance:
    """For one row, the chance that a draft of each kind is accepted."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._tried, self._accepted = [0.0] * len(priors), [0.0] * len(priors)

    def expected(self, kinds: Sequence[int]) -> list[float]:
        """For each of these drafts, the chance that it and all before it are accepted."""
        chances, reached = [], 1.0
        for kind in kinds:
            accepted = self._accepted[kind] + _PRIOR_WEIGHT * self._priors[kind]
            reached *= accepted / (self._tried[kind] + _PRIOR_WEIGHT)
            chances.append(reached)
        return chances

    def note(self, kinds: Sequence[int], accepted: int) -> None:
        """After any step, with the drafts that it had."""
        self._tried = [_DECAY * x for x in self._tried]
        self._accepted = [_DECAY * x for x in self._accepted]
        for index, kind in enumerate(kinds[: accepted + 1]):
            self._tried[kind] += 1
            self._accepted[kind] += index < accepted


class DraftScheduler:
    """For so many rows, a step with k drafts is taken to cost 1 + c * (k + 1) plain ones.

    c is measured. Without a `timed` clock it keeps its first guess, and so always makes the same
    choices.
    """

    def __init__(self, step_cost: float, rows: int, timed: bool) -> None:
        # The chances of a batch vary little, so it would never try drafts after too high a guess.
        self._is_hopeful = timed and rows > 1
        self._first_cost = step_cost / 2 if self._is_hopeful else step_cost
        self._timed = timed
        self._counts = range(1, MOST_DRAFTS + 1) if rows == 1 else _COUNTS_IN_A_BATCH
        self._plain: deque[float] = deque(maxlen=_SAMPLES)
        self._drafted: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._idle_steps, self._runs = 0, Counter[int]()
        self._untimed_runs = 0 if rows == 1 else _STEPS_TO_RECORD

    def choose(self, expected: Sequence[Sequence[float]]) -> int:
        """The drafts in each row that give the most tokens for their time."""
        if not any(expected) or (self._timed and len(self._plain) < _WARM_UP_STEPS):
            return 0
        best, best_gain, cost = 0, _LEAST_GAIN, self._cost()
        # Until measurements outvote a hopeful guess, it risks only one draft.
        is_trying = self._is_hopeful and len(self._drafted) < 2
        for count in self._counts[: 1 if is_trying else None]:
            tokens = 1 + sum(sum(chances[:count]) for chances in expected) / len(expected)
            if (gain := tokens / (1 + cost * (count + 1))) > best_gain:
                best, best_gain = count, gain
        return best

    def after_plain_step(self, seconds: float | None) -> None:
        """`seconds` is None for a step that was not timed by itself."""
        self._runs[0] += 1
        if seconds is not None and self._timed and self._runs[0] > self._untimed_runs:
            self._plain.append(seconds)
        self._idle_steps += 1
        if self._idle_steps % _STALE_STEPS == 0 and self._drafted:
            self._drafted.popleft()

    def after_drafts(self, count: int, seconds: float) -> None:
        self._idle_steps = 0
        self._runs[count] += 1
        if self._runs[count] > self._untimed_runs:
            self._drafted.append((count, seconds))

    def _cost(self) -> float:
        """The first guess takes part, so that one step that compiled a kernel decides nothing."""
        if not self._plain:
            return self._first_cost
        plain = statistics.median_low(self._plain)
        costs = [max(seconds / plain - 1, 0.0) / (count + 1) for count, seconds in self._drafted]
        return statistics.median_low([self._first_cost, *costs])
