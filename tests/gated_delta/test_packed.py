"""Packed sequences, forward and backward."""

import jax
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxkernels._math import blocks
from mlxkernels.plain.engine import ENGINE
from tests import arrays, oracle
from tests.gated_delta.cases import (
    OP,
    both_decays,
    check,
    check_gradients,
    cotangents,
    make,
    packed,
)

OFFSETS = [0, 1, 3, 67, 130]


@both_decays
@pytest.mark.targets(quick=bool)
def test_each_sequence_equals_that_sequence_alone(target, per_key):
    case = packed(OFFSETS, per_key=per_key, masked=per_key)
    check(target, case)
    check_gradients(target, case)


@given(cuts=st.lists(st.sampled_from([0, 1, 8, 16, 17, 64, 65, 128, 130]), min_size=3, max_size=3))
def test_random_offsets_and_empty_sequences(target, cuts):
    case = packed([0, *sorted(cuts), 130])
    check(target, case)
    check_gradients(target, case)


@pytest.mark.parametrize("offsets", [[0, 1, 2, 2, 3], [0, 700, 701, 1300], [0, 0, 0], [0]])
def test_short_long_and_no_sequences_from_zero_states(target, offsets):
    check(target, packed(offsets, Hv=1) | {"initial_state": None})


@pytest.mark.parametrize("junk", [3.0, np.nan])
def test_nothing_leaks_from_one_sequence_to_the_others(target, junk):
    case, changed = packed(OFFSETS), packed(OFFSETS)
    weights, other_weights = cotangents(case), cotangents(case)
    for x in (*(changed[name] for name in ("q", "k", "v", "gamma", "beta")), other_weights[0]):
        x[:, 0] = junk
    changed["initial_state"][0] = other_weights[1][0] = junk

    def the_rest(weights, case):
        (y, state), gradients = target.gradients(OP, weights, **case)
        d_state = gradients.pop("initial_state")
        return [state[1:], d_state[1:], *(x[:, 1:] for x in (y, *gradients.values()))]

    np.testing.assert_equal(the_rest(other_weights, changed), the_rest(weights, case))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 9, 4, 20], "cu_seqlens decreases from 9 to 4 at index 2"),
        ([2, 9, 20], "cu_seqlens starts at 2; expected 0"),
        ([0, 9, 19], "cu_seqlens ends at 19; expected T=20"),
        ([0, 9, 21], "cu_seqlens ends at 21; expected T=20"),
        ([0], r"cu_seqlens has shape \(1,\)"),
        ([[0, 20]], r"cu_seqlens has shape \(1, 2\)"),
    ],
)
@pytest.mark.targets(quick=bool)
def test_bad_offsets(target, offsets, message):
    case = make() | {"initial_state": None, "cu_seqlens": np.array(offsets, np.int32)}
    with pytest.raises(ValueError, match=message):
        OP(**arrays.all_to(target.kind, case), backend=target.backend)


def test_other_mistakes():
    with pytest.raises(ValueError, match="packs one row, but the batch has B=2"):
        OP(**make(B=2), cu_seqlens=np.array([0, 9, 20]))
    with pytest.raises(ValueError, match=r"initial_state has shape .*; expected \[sequences=2, "):
        OP(**make(), cu_seqlens=np.array([0, 9, 20]))
    with pytest.raises(TypeError, match="cu_seqlens has dtype float64"):
        OP(**make(), cu_seqlens=np.array([0.0, 20.0]))


@pytest.mark.targets(
    where=lambda target: target.kind == "jax" or target.backend in ("mlx", "metal")
)
def test_traced_offsets_are_forced_into_range(target):
    case, compile_ = packed(OFFSETS), {"jax": jax.jit, "mlx": mx.compile}[target.kind]
    function = compile_(lambda case: target.call(OP, **case))
    for offsets, meant in (
        (OFFSETS, OFFSETS),
        ([5, -7, 90, 2**30, 60], [0, 0, 90, 130, 130]),
        ([0, 70, 9, 80, 130], [0, 70, 70, 80, 130]),
    ):
        given = arrays.all_to(target.kind, case | {"cu_seqlens": np.array(offsets, np.int32)})
        results = list(map(arrays.to_numpy, function(given)))
        target.assert_close(results, oracle.gated_delta(**case | {"cu_seqlens": meant}))


def test_sequences_are_not_padded_to_the_longest():
    offsets = mx.array([*range(0, 500, 5), 4000])
    layout = blocks.layout(mx, 1, 4000, offsets, 32, ENGINE.block)
    assert layout.split(mx.zeros((1, 4000))).size < 2 * 4000
