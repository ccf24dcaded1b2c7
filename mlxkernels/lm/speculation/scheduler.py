"""Chooses how many drafts to make, from how many have been accepted and what steps have cost."""

import statistics
from collections import deque
from collections.abc import Sequence

MOST_DRAFTS = 7  # with the token before them, as many as a fused layer step takes
_PRIOR_WEIGHT = 2.0  # in drafts
_DECAY = 0.98  # of what has been seen, with each step. So a poor drafter is tried again
_LEAST_GAIN = 1.05
_SAMPLES = 7
_STALE_STEPS = 128  # without drafts, after which one sample of their cost is forgotten
_WARM_UP_STEPS = 2


class DraftScheduler:
    """A step with k drafts is taken to cost 1 + c * (k + 1) plain ones, with c measured.

    Without a `timed` clock it keeps the first guess of c, and so always makes the same choices.
    """

    def __init__(self, priors: Sequence[float], step_cost: float, timed: bool) -> None:
        self._priors, self._step_cost, self._timed = priors, step_cost, timed
        self._tried, self._accepted = [0.0] * len(priors), [0.0] * len(priors)
        self._plain: deque[float] = deque(maxlen=_SAMPLES)
        self._costs: deque[float] = deque(maxlen=_SAMPLES)
        self._cost, self._idle_steps = step_cost, 0

    def choose(self, kinds: Sequence[int]) -> int:
        """How many of these drafts give the most tokens for their time."""
        if self._timed and len(self._plain) < _WARM_UP_STEPS:
            return 0
        best, best_gain, reached, tokens = 0, _LEAST_GAIN, 1.0, 1.0
        for count, kind in enumerate(kinds, 1):
            accepted = self._accepted[kind] + _PRIOR_WEIGHT * self._priors[kind]
            reached *= accepted / (self._tried[kind] + _PRIOR_WEIGHT)
            tokens += reached
            if (gain := tokens / (1 + self._cost * (count + 1))) > best_gain:
                best, best_gain = count, gain
        return best

    def after_plain_step(self, seconds: float | None) -> None:
        """`seconds` is None for a step that was not timed by itself."""
        self._decay()
        if seconds is not None and self._timed:
            self._plain.append(seconds)
        self._idle_steps += 1
        if self._idle_steps % _STALE_STEPS == 0 and self._costs:
            self._costs.popleft()
            self._update_cost()

    def after_drafts(self, kinds: Sequence[int], accepted: int, seconds: float) -> None:
        self._decay()
        self._idle_steps = 0
        for index, kind in enumerate(kinds[: accepted + 1]):
            self._tried[kind] += 1
            self._accepted[kind] += index < accepted
        if self._plain:
            extra = seconds / statistics.median_low(self._plain) - 1
            self._costs.append(max(extra, 0.0) / (len(kinds) + 1))
            self._update_cost()

    def _update_cost(self) -> None:
        """The first guess takes part, so that one step that compiled a kernel decides nothing."""
        self._cost = statistics.median_low([self._step_cost, *self._costs])

    def _decay(self) -> None:
        self._tried = [_DECAY * x for x in self._tried]
        self._accepted = [_DECAY * x for x in self._accepted]
