"""The private op of a router on every kernel, against float64 and beside mlx-lm."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gpt_oss, nemotron_h

from mlxkernels.ops.experts import router
from tests.support import arrays
from tests.support.cases import full
from tests.support.expert_cases import ROUTERS, check_router, router_case
from tests.support.rowwise_cases import as_function
from tests.support.targets import targets_of

TARGETS = targets_of("router")


@pytest.mark.parametrize("dtype", ["bfloat16", full("float16"), full("float32")])
@pytest.mark.parametrize("form", ROUTERS)
def test_the_choice_and_its_weights(target, form, dtype):
    check_router(target, form, dtype)


def stocks_choice(form, x, bias, options):
    if form == "deepseek":
        settings = options.top_k, options.groups, options.kept_groups, options.scale, True
        return nemotron_h.group_expert_select(x, bias, *settings)[0]
    scores = mx.softmax(x, axis=-1, precise=True) if form == "qwen" else x
    return gpt_oss.mlx_topk(scores, options.top_k)[1]


@pytest.mark.parametrize("form", ["qwen", "deepseek", "gpt-oss"])
def test_ties_go_as_in_stock(target, form):
    """The logits of one token differ, but so little that Qwen's scores round to the same."""
    given, options = router_case(form, "bfloat16")
    given["x"][0, 0] = np.linspace(1e-4, 0, given["x"].shape[2])
    indices, _ = target.run(as_function(router.OP, options), **given)
    expected = stocks_choice(form, **arrays.all_to("mlx", given), options=options)
    np.testing.assert_array_equal(np.sort(indices), np.sort(expected))


@pytest.mark.parametrize("form", ROUTERS)
def test_logits_that_are_not_finite_choose_distinct_experts_that_exist(target, form):
    given, options = router_case(form, "bfloat16")
    x = given["x"]
    x[0, 0, 3], x[0, 1], x[0, 2], x[0, 3, 1:] = np.nan, np.nan, -np.inf, -np.inf
    indices, weights = target.run(as_function(router.OP, options), **given)
    assert indices.max() < x.shape[2]
    assert all(len(set(row)) == options.top_k for row in indices[0])
    has_nan = np.isnan(weights[0].astype(np.float32)).any(axis=1)
    assert has_nan.tolist() == [True, True, options.scoring != "sigmoid", False, False, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 73}, "top_k is 73"),
        ({"groups": 5}, "72 experts, which is not a multiple of groups=5"),
        ({"groups": 72}, "groups is 72"),
        ({"kept_groups": 9}, "kept_groups is 9"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
    ],
)
def test_bad_options_are_refused(changes, message):
    given, options = router_case("deepseek", "float32")
    with pytest.raises(ValueError, match=message):
        as_function(router.OP, options._replace(**changes))(None, **given)
