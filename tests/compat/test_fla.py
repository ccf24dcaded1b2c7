"""flash-linear-attention's signatures, against the oracle with their conventions written out."""

import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.compat import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from tests.support import arrays
from tests.support.delta_cases import make, packed
from tests.support.oracle import relative_rms
from tests.support.oracles import gated_delta as oracle

PER_KEY = [chunk_kda, fused_recurrent_kda]
FUNCTIONS = [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, *PER_KEY]


def ported(case):
    arguments = {name: case[name] for name in ("q", "k", "v", "beta", "cu_seqlens") if name in case}
    state = case["initial_state"].swapaxes(-1, -2).copy()
    return arguments | {
        "g": np.log(case["gamma"]),
        "initial_state": state,
        "output_final_state": True,
    }


def assert_matches(results, case, v_first=False):
    y, state = oracle.gated_delta(**{"scale": 32**-0.5} | case)
    assert relative_rms(results[0], y) < 1e-5
    assert relative_rms(results[1], state if v_first else state.swapaxes(-1, -2)) < 1e-5


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("kind", arrays.TYPES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_defaults_and_layout(function, kind):
    case = packed([0, 7, 20], per_key=function in PER_KEY)
    arguments = arrays.all_to(kind, ported(case))
    assert_matches(function(**arguments), case)
    assert function(**arguments | {"output_final_state": False})[1] is None


@pytest.mark.parametrize("kind", arrays.TYPES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_gates_computed_in_the_kernel(function, kind):
    case, random = make(per_key=function in PER_KEY), np.random.default_rng(1)
    raw, raw_beta = (random.standard_normal(case[name].shape, "f") for name in ("gamma", "beta"))
    A_log, bias = np.float32([-3, -1]), random.standard_normal(raw.shape[2:], "f")
    speed = np.exp(A_log).reshape(2, *[1] * (raw.ndim - 3))
    arguments = ported(case) | {"g": raw, "beta": raw_beta, "A_log": A_log, "dt_bias": bias.ravel()}
    arguments |= {"initial_state": case["initial_state"], "scale": 2.0}
    flags = "use_gate_in_kernel use_beta_sigmoid_in_kernel use_qk_l2norm_in_kernel allow_neg_eigval"
    arguments |= dict.fromkeys([*flags.split(), "state_v_first"], True)
    case |= {"beta": 2 * sigmoid(raw_beta), "scale": 2.0, "qk_l2norm": True, "log_decay": True}
    expected = case | {"gamma": -speed * np.log1p(np.exp(raw + bias))}
    assert_matches(function(**arrays.all_to(kind, arguments)), expected, v_first=True)
    if function in PER_KEY:
        arguments |= {"safe_gate": True} if function is chunk_kda else {}
        results = function(**arrays.all_to(kind, arguments), lower_bound=-0.2)
        assert_matches(
            results, case | {"gamma": -0.2 * sigmoid(speed * (raw + bias))}, v_first=True
        )


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_older_name_of_the_layout_and_options_that_change_nothing(function):
    case = make(per_key=function in PER_KEY)
    arguments = ported(case)
    arguments |= {"disable_recompute": True} if function is chunk_kda else {}
    assert_matches(function(**arguments, transpose_state_layout=False), case)
    arguments |= {"initial_state": case["initial_state"], "transpose_state_layout": True}
    assert_matches(function(**arguments), case, v_first=True)


def test_recurrent_form_multiplies_its_decays_and_may_omit_them():
    case, by_key = make(), make(per_key=True, seed=1)["gamma"]
    results = fused_recurrent_gated_delta_rule(**ported(case), gk=np.log(by_key))
    assert_matches(results, case | {"gamma": case["gamma"][..., None] * by_key})
    results = fused_recurrent_gated_delta_rule(**ported(case) | {"g": None, "beta": None})
    assert_matches(results, case | dict.fromkeys(("gamma", "beta"), np.ones((1, 20, 2))))


def test_positional_order_and_gradient():
    case = make()
    q, k, v, beta, g, state, _ = arrays.all_to("mlx", ported(case)).values()
    assert_matches(
        fused_recurrent_gated_delta_rule(q, k, v, g, None, None, beta, None, state, True), case
    )
    d_g = mx.grad(lambda g: chunk_gated_delta_rule(q, k, v, g, beta, 1.0, state)[0].sum())(g)
    weights = np.ones(v.shape), np.zeros(case["initial_state"].shape)
    expected = oracle.gated_delta_gradients(weights, **case)["gamma"] * case["gamma"]
    assert relative_rms(d_g, expected) < 1e-4


ONE = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (chunk_gated_delta_rule, {"cp_context": object()}, mk.UnsupportedError, "cp_context"),
        (chunk_gated_delta_rule, {"chunk_indices": ONE}, mk.UnsupportedError, "chunk_indices"),
        (fused_recurrent_gated_delta_rule, {"gv": ONE}, mk.UnsupportedError, "gv is not"),
        (chunk_kda, {"return_intermediate_states": True}, mk.UnsupportedError, "intermediate"),
        (chunk_kda, {"state_v_first": True, "transpose_state_layout": True}, ValueError, "older"),
        (fused_recurrent_kda, {"use_gate_in_kernel": True}, ValueError, "needs A_log"),
        (chunk_gated_delta_rule, {"head_first": True}, TypeError, "head_first"),
        (chunk_gated_delta_rule, {"chunk_size": 8}, ValueError, "chunk_size is 8"),
        (chunk_gated_delta_rule, {"use_gate_in_kernel": True}, ValueError, "needs A_log"),
        (chunk_gated_delta_rule, {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid"),
        (chunk_gated_delta_rule, {"cu_seqlens_cpu": ONE}, ValueError, "not a copy of cu_seqlens"),
        (chunk_kda, {"safe_gate": True, "use_gate_in_kernel": True}, ValueError, "lower_bound"),
        (chunk_kda, {"A_log": ONE}, ValueError, "A_log needs use_gate_in_kernel"),
        (chunk_gated_delta_rule, {"dt_bias": ONE}, ValueError, "dt_bias needs use_gate_in_kernel"),
        (fused_recurrent_kda, {"lower_bound": -5.0}, ValueError, "lower_bound needs use_gate"),
        (chunk_kda, {"use_gate_in_kernel": True, "A_log": ONE[:1]}, ValueError, "A_log has 1"),
        (chunk_kda, {"g": np.ones((1, 20, 2), "f")}, ValueError, r"\[chunk_kda\] g has shape"),
        (chunk_kda, {"state_v_first": True}, ValueError, r"expected \[N, HV=2, V=16, K=32\]"),
    ],
)
def test_an_option_is_never_ignored(function, options, error, message):
    with pytest.raises(error, match=message):
        function(**ported(make(per_key=function in PER_KEY)) | options)
