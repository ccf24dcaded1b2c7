"""The code that a GPU's compiler makes of the row-wise kernels, at the sizes of real models."""

import pytest

from mlxkernels.metal import sim
from mlxkernels.runtime import dispatch
from tests.support.limits import assert_within_limits, mean_load_width
from tests.support.rowwise_shapes import REAL, real_call

pytestmark = [pytest.mark.usefixtures("gpu_clang"), pytest.mark.all_kernels]

# The most divergent branches in the whole kernel, and the fewest bytes in a mean load. A head is
# read by strides that are known only at run time, so its loads are single elements.
LIMITS = {
    "sum": (3, 8),
    "widest sum": (5, 8),
    "heads": (2, 2),
    "heads with periods": (2, 2),
    "top-k": (20, 8),
    "top-p": (26, 8),
}


@pytest.mark.parametrize("name", REAL)
def test_a_row_wise_kernel(name):
    with sim.dry_run() as launches:
        dispatch.run(real_call(name)._replace(backend="metal-sim"))
    (launch,), (branches, load_width) = launches, LIMITS[name]
    code = assert_within_limits(launch, branches=branches, load_width=0, simdgroups=16)
    assert code.whole.divergent_branches <= branches
    assert mean_load_width(code.whole.loads) >= load_width
    assert code.registers <= 104  # or an M1 would refuse a threadgroup of 512
