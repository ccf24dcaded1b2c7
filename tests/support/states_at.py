"""What `states_at` should give: the oracle, run up to each position."""

import numpy as np


def up_to(case, position):
    return case | {"mask": case["mask"] & (np.arange(case["mask"].shape[1]) < position)}


def expected(op, case, positions):
    states = [op.oracle(**up_to(case, t))[1] for t in positions]
    return *op.oracle(**case)[:2], np.stack(states, axis=1)
