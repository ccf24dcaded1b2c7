"""A NaN or an infinity in an unmasked token: it shows from that token on, and nowhere else.

One call holds many faults, each in a sequence of its own, so that a kernel compiles only once.
"""

import numpy as np
import pytest

from tests.support.cases import RECURRENT, per_token
from tests.support.non_finite import (
    POSITIONS,
    SEQUENCES,
    T,
    assert_contained,
    check_forward,
    check_packed,
    with_a_fault_in_each_row,
)
from tests.support.states_at import expected as expected_with_states

OPS = RECURRENT
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the oracles' arithmetic


@pytest.mark.parametrize("token", POSITIONS)
def test_earlier_tokens_and_other_heads_are_right(target, op, token):
    check_forward(target, op, with_a_fault_in_each_row(op.make(T=T, rows=SEQUENCES), token))


def test_a_masked_token_does_not_carry_the_last_live_one_back(target, op):
    """Only tokens 0, 2 and 5 are there, and the last of them has the fault."""
    case = with_a_fault_in_each_row(op.make(T=T, rows=SEQUENCES), 5)
    case["mask"][:] = np.isin(np.arange(T), [0, 2, 5])
    check_forward(target, op, case)


@pytest.mark.full
def test_16_bits_and_every_default(target, op):
    case = op.make(T=T, rows=SEQUENCES, dtype="bfloat16", extras=())
    check_forward(target, op, with_a_fault_in_each_row(case, 13) | {"initial_state": None})


def test_the_states_at_earlier_positions_are_right(target, op):
    case, positions = with_a_fault_in_each_row(op.make(T=T, rows=SEQUENCES), 13), [10, 13, 15]
    y, _, states = target.run(op.function, **case, states_at=positions)
    expected_y, _, expected_states = expected_with_states(op, case, positions)
    assert np.isfinite(expected_states[:, :2]).all()
    assert_contained(target, y, expected_y, 3)
    assert_contained(target, states, expected_states, 3)


def test_other_packed_sequences_and_their_gradients_are_right(target, op):
    check_packed(target, op)


@pytest.mark.full
def test_the_gradients_of_other_rows_are_right(target, op):
    case = with_a_fault_in_each_row(op.make(T=T, rows=SEQUENCES + 1), 13)
    weights = op.cotangents(case)
    gradients = target.gradients(op.function, weights, **case)[1]
    expected = op.oracle(**case)[2](*weights)
    for name in [*per_token(case), "initial_state"]:
        assert not np.isfinite(gradients[name][~np.isfinite(expected[name])]).any(), name
        target.assert_gradient(gradients[name][-1], expected[name][-1], name)
