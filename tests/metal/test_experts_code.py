"""The code that a GPU's compiler makes of a mixture's kernels, at the sizes of real models."""

import pytest

from mlxkernels.metal import sim
from mlxkernels.runtime import dispatch
from tests.support.cases import full
from tests.support.expert_cases import FOUR_BITS, REAL, real_call
from tests.support.limits import assert_within_limits

pytestmark = [pytest.mark.usefixtures("gpu_clang"), pytest.mark.all_kernels]
every_dtype = pytest.mark.parametrize("dtype", ["bfloat16", full("float32")])


def launches_of(call):
    with sim.dry_run() as launches:
        dispatch.run(call)
    return launches


@every_dtype
@pytest.mark.parametrize("model", REAL)
def test_the_router_is_one_launch(model, dtype):
    (launch,) = launches_of(real_call(model, "router", dtype))
    code = assert_within_limits(launch, branches=0, load_width=0)
    assert code.whole.divergent_branches <= 1


@every_dtype
@pytest.mark.parametrize(
    ("model", "layout"), [*((model, None) for model in REAL), ("nemotron", FOUR_BITS)]
)
def test_the_experts_are_two(model, layout, dtype):
    """Only a scale or a bias is read by itself. A row's codes come 8 or 16 bytes at a time."""
    up, down = launches_of(real_call(model, "experts", dtype, layout))
    for launch, branches in ((up, 1), (down, 4)):
        code = assert_within_limits(launch, branches=branches, load_width=4, simdgroups=1024)
        assert code.registers <= 104
