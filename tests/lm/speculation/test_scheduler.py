"""How many drafts are made, on a clock that the test keeps."""

import random

import pytest

from mlxkernels.lm.speculation.scheduler import MOST_DRAFTS, DraftScheduler


def speed_up(chances, cost):
    """Over plain decoding, in 1,000 tokens for each chance. A draft adds `cost` plain steps."""
    scheduler, draw, found = DraftScheduler((0.75, 0.65), 0.3, timed=True), random.Random(0), []
    for chance in chances:
        tokens = seconds = 0
        while tokens < 1000:
            kinds = [min(depth, 1) for depth in range(MOST_DRAFTS)]
            count = scheduler.choose(kinds)
            accepted = next((i for i in range(count) if draw.random() >= chance), count)
            taken = 1 + cost * count
            if count:
                scheduler.after_drafts(kinds[:count], accepted, taken)
            else:
                scheduler.after_plain_step(taken)
            tokens, seconds = tokens + accepted + 1, seconds + taken
        found.append(tokens / seconds)
    return found


@pytest.mark.parametrize("chance", [0.0, 0.3, 0.6, 0.8, 1.0])
@pytest.mark.parametrize("cost", [0.05, 0.3, 1.5])
def test_it_comes_near_the_best_fixed_number_and_never_loses_much(chance, cost):
    best = max(sum(chance**i for i in range(n + 1)) / (1 + cost * n) for n in range(8))
    (found,) = speed_up([chance], cost)
    assert found > max(0.85 * best, 0.95)


def test_it_drafts_again_once_the_text_has_become_easy():
    hard, easy = speed_up([0.0, 1.0], 0.2)
    assert hard > 0.95
    assert easy > 2.5
