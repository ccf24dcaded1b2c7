"""How many drafts are made, on a clock that the test keeps."""

import random

import pytest

from mlxkernels.lm.speculation.scheduler import MOST_DRAFTS, Acceptance, DraftScheduler


def speed_up(chances, cost, rows=1):
    """Over plain decoding, in 1,000 tokens of each row for each chance.

    A draft in each row adds `cost` plain steps.
    """
    scheduler, draw, found = DraftScheduler(0.3, rows, timed=True), random.Random(0), []
    batch = [Acceptance((0.75, 0.65)) for _ in range(rows)]
    kinds = [min(depth, 1) for depth in range(MOST_DRAFTS)]
    for chance in chances:
        tokens = seconds = 0
        while tokens < 1000:
            count = scheduler.choose([row.expected(kinds) for row in batch])
            for row in batch:
                accepted = next((i for i in range(count) if draw.random() >= chance), count)
                row.note(kinds[:count], accepted)
                tokens += (accepted + 1) / rows
            taken = 1 + cost * count
            if count:
                scheduler.after_drafts(count, taken)
            else:
                scheduler.after_plain_step(taken)
            seconds += taken
        found.append(tokens / seconds)
    return found


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("chance", [0.0, 0.3, 0.6, 0.8, 1.0])
@pytest.mark.parametrize("cost", [0.05, 0.3, 1.5])
def test_it_comes_near_the_best_fixed_number_and_never_loses_much(chance, cost, rows):
    best = max(sum(chance**i for i in range(n + 1)) / (1 + cost * n) for n in range(8))
    (found,) = speed_up([chance], cost, rows)
    assert found > max(0.85 * best, 0.95)


def test_it_drafts_again_once_the_text_has_become_easy():
    hard, easy = speed_up([0.0, 1.0], 0.2)
    assert hard > 0.95
    assert easy > 2.5
