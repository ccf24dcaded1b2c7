"""The forms, options and sizes that the gated delta rule has of its own."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import arrays
from tests.support.delta_cases import OP, both_decays, check, in_logs, make, row, tokens
from tests.support.oracles import gated_delta as oracle
from tests.support.targets import targets_of

TARGETS = targets_of("gated_delta_update")


@both_decays
@pytest.mark.parametrize("dtype", arrays.DTYPES)
@pytest.mark.targets(quick=bool)
def test_matches_the_oracle(target, dtype, per_key):
    check(target, make(T=41, B=2, Hk=2, Hv=4, dtype=dtype, per_key=per_key, masked=True))


@both_decays
def test_matches_mlx_fast(target, per_key):
    case = make(T=41, B=2, Hk=2, Hv=4, per_key=per_key, masked=True, seed=1)
    expected = mx.fast.gated_delta_update(**arrays.all_to("mlx", case))
    target.assert_close(target.run(OP, **case), expected)


def test_real_head_size_over_several_blocks(target):
    check(target, make(T=300, Dk=128, Dv=128))


@both_decays
def test_log_decay_scale_and_l2norm(target, per_key):
    case = in_logs(make(per_key=per_key))
    case["k"] = case["k"] * np.linspace(0.01, 30, 20, dtype=np.float32)[:, None, None]
    check(target, case | {"scale": -0.25, "qk_l2norm": True})


@pytest.mark.parametrize(("Hk", "Hv"), [(1, 1), (3, 3), (2, 6)])
def test_value_heads_read_their_own_key_head(target, Hk, Hv):
    check(target, make(Hk=Hk, Hv=Hv))


@pytest.mark.targets(where=lambda target: not target.is_chunked)
@pytest.mark.parametrize(("Dk", "Dv"), [(1, 1), (7, 3), (130, 37)])
@pytest.mark.parametrize(("T", "per_key"), [(3, True), (20, False)])
def test_odd_head_sizes(target, Dk, Dv, T, per_key):
    check(target, make(T=T, Dk=Dk, Dv=Dv, per_key=per_key))


@pytest.mark.targets(where=lambda target: target.variant == "nax")
@pytest.mark.parametrize(("Dk", "Dv"), [(48, 64), (96, 96), (16, 48)])
def test_four_two_or_one_simdgroups_share_their_keys(target, Dk, Dv):
    case = make(T=37, Dk=Dk, Dv=Dv, dtype="bfloat16", masked=True)
    case["mask"][:, 16:32] = False
    for name in ("q", "k", "v"):
        case[name][~case["mask"]] = np.nan
    check(target, case)


def test_largest_metal_head_size(target):
    check(target, make(Hv=1, Dk=256, Dv=256))


@pytest.mark.parametrize("masked", [False, True])
def test_smallest_call(target, masked):
    """Metal passes inputs of under eight elements in another address space."""
    check(target, make(T=1, Hv=1) | ({"mask": np.ones((1, 1), bool)} if masked else {}))


def test_gates_and_state_in_16_bits(target):
    case = make(dtype="bfloat16")
    for name, dtype in (("gamma", "float16"), ("beta", "bfloat16"), ("initial_state", "bfloat16")):
        case[name] = case[name].astype(arrays.DTYPES[dtype])
    check(target, case)


def test_mixed_dtypes_promote_as_in_mlx_fast(target):
    case = make()
    check(target, case | {"q": case["q"].astype(np.float16)})


@pytest.mark.parametrize("T", [2, 20])
def test_all_masked_leaves_the_state_exactly(target, T):
    case = make(T=T) | {"mask": np.zeros((1, T), bool)}
    y, state = target.run(OP, **case)
    assert not y.any()
    np.testing.assert_array_equal(state, case["initial_state"])


@pytest.mark.targets(where=lambda target: target.kind == "mlx")
@pytest.mark.parametrize(("T", "dtype"), [(2, "float32"), (20, "bfloat16")])
def test_strided_reversed_and_broadcast_views(target, T, dtype):
    case = make(T=T, B=2, Hk=2, dtype=dtype, masked=True)
    case["gamma"][:] = case["gamma"][:1]
    views = arrays.all_to("mlx", case)
    views["q"] = mx.repeat(views["q"], 2, axis=3)[..., ::2]
    views["k"] = mx.contiguous(views["k"][:, ::-1])[:, ::-1]
    views["v"] = mx.concatenate([views["v"] * 0, views["v"]], axis=3)[..., 16:]
    views["gamma"] = mx.broadcast_to(views["gamma"][:1], (2, T, 2))
    for name in ("initial_state", "mask"):
        views[name] = mx.contiguous(views[name].T).T
    results = list(map(arrays.to_numpy, target.call(OP, **views)))
    target.assert_close(results, oracle.gated_delta(**case))


def test_nan_stays_in_its_row(target):
    case = make(B=2)
    case["k"][0, 3] = np.nan
    y, state = target.run(OP, **case)
    assert np.isnan(state[0]).all()
    target.assert_close((y[1:], state[1:]), oracle.gated_delta(**row(case, 1)))


@given(
    T=st.integers(1, 64),
    Hv=st.sampled_from([1, 2]),
    per_key=st.booleans(),
    lowest_gate=st.sampled_from([0.0, 0.5, 0.99]),
    seed=st.integers(0, 2**16),
)
def test_random_calls_match_the_oracle(target, T, Hv, per_key, lowest_gate, seed):
    case = make(T=T, B=2, Hv=Hv, per_key=per_key, masked=True, seed=seed)
    case["gamma"] = np.random.default_rng(seed).uniform(lowest_gate, 1, case["gamma"].shape)
    check(target, case | {"gamma": case["gamma"].astype(np.float32)})


@given(cuts=st.lists(st.integers(0, 30), min_size=1, max_size=3), seed=st.integers(0, 2**16))
def test_split_calls_equal_one_call(target, cuts, seed):
    case = make(T=30, masked=True, seed=seed)
    state, outputs = case["initial_state"], []
    for start, stop in itertools.pairwise([0, *sorted(cuts), 30]):
        y, state = target.run(OP, **tokens(case, slice(start, stop), initial_state=state))
        outputs.append(y)
    target.assert_close((np.concatenate(outputs, axis=1), state), oracle.gated_delta(**case))


@pytest.mark.full
@both_decays
@pytest.mark.parametrize("Dk", range(16, 257, 16))
def test_every_multiple_of_16(target, Dk, per_key):
    dtype = list(arrays.DTYPES)[Dk // 16 % 3]
    case = make(T=35, Dk=Dk, Dv=272 - Dk, dtype=dtype, per_key=per_key, masked=True)
    check(target, case | {"qk_l2norm": Dk % 32 == 0})
