"""The private op of the chosen experts on every kernel, against float64."""

import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.ops.experts import chosen
from mlxkernels.ops.linear.weights import Layout
from mlxkernels.runtime import dispatch
from tests.support import arrays
from tests.support.cases import full
from tests.support.expert_cases import (
    EXPERTS,
    LIMITS,
    MXFP4,
    REAL,
    check_experts,
    experts_case,
    real_call,
)
from tests.support.oracle import relative_rms
from tests.support.oracles import experts as oracle
from tests.support.rowwise_cases import as_function
from tests.support.targets import NATIVE, targets_of

TARGETS = targets_of("experts")


@pytest.mark.parametrize("dtype", ["float32", full("float16"), full("bfloat16")])
@pytest.mark.parametrize(  # each of the others compiles a kernel of its own
    "form", [x if x == "qwen" else pytest.param(x, marks=pytest.mark.all_kernels) for x in EXPERTS]
)
def test_each_form(target, form, dtype):
    check_experts(target, *experts_case(form, dtype, B=2, T=4))


@pytest.mark.parametrize("layout", [Layout("affine", 4, 128), MXFP4], ids=str)
def test_one_token_whose_rows_take_several_turns(target, layout):
    sizes = {"T": 1, "E": 2, "K": 1, "D": 640, "I": 640, "S": 2176}
    check_experts(
        target, *experts_case("qwen", "bfloat16", **sizes, options=chosen.Options(layout))
    )


@pytest.mark.parametrize("threads", ["1", "32"])
@pytest.mark.parametrize(("eight_bits", "limit"), [(False, 2e-3), (True, 2e-2)])
def test_a_prompt_whose_tokens_crowd_one_expert(monkeypatch, threads, eight_bits, limit):
    monkeypatch.setenv("MLXKERNELS_THREADS", threads)
    given, options = experts_case("qwen", "bfloat16", B=2, T=75, E=9, K=2, D=192, I=192, S=320)
    given["indices"][..., 0] = 7
    (y,) = NATIVE.run(as_function(chosen.OP, options._replace(eight_bits=eight_bits)), **given)
    assert relative_rms(y, oracle.experts(given, options)) < limit


@pytest.mark.parametrize("form", EXPERTS)
@pytest.mark.all_kernels
def test_a_missing_expert_or_a_nan_spoils_its_own_token_alone(target, form):
    given, options = experts_case(form, "float32", B=2, T=4)
    expected = oracle.experts(given, options)
    given["indices"][0, :3, 4], given["x"][0, 3, 9] = (3, 2**31, 2**32 - 1), np.nan
    (y,) = target.run(as_function(chosen.OP, options), **given)
    assert np.isnan(y[0]).all()
    assert relative_rms(y[1], expected[1]) < LIMITS["float32"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gate_codes", lambda x: None, r"gate_codes has no array; expected shape \(3, 64, 8\)"),
        ("down_scales", lambda x: x[:2], r"down_scales has shape \(2, 64, 1\)"),
        ("shared_up_codes", lambda x: None, "shared_gate_codes has shape .*; expected no array"),
        ("up_codes", lambda x: x[:0], "up_codes has shape .*; expected at least one"),
        ("weights", lambda x: x[..., :2], "weights has shape"),
        ("x", lambda x: x[..., :48], "the width D is 48, which is not a multiple"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(name, change, message):
    given, options = experts_case("qwen", "float32")
    with pytest.raises(ValueError, match=message):
        as_function(chosen.OP, options)(None, **given | {name: change(given[name])})


@pytest.mark.all_kernels
@pytest.mark.parametrize("op", ["router", "experts"])
@pytest.mark.parametrize("model", REAL)
def test_real_sizes_pass_the_check_at_first_use(gpu, model, op):
    assert dispatch.explain(real_call(model, op)._replace(backend=None)).backend == "metal"
    assert gpu.launched


def test_the_kernels_refuse_other_codes():
    given, options = experts_case(
        "qwen", "float32", options=chosen.Options(Layout("affine", 6, 64))
    )
    with pytest.raises(mk.UnsupportedError, match="affine weights of 4 or 8 bits"):
        as_function(chosen.OP, options)("metal-sim", **arrays.all_to("mlx", given))
