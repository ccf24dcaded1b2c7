"""The code that a GPU's compiler makes of the recurrent kernels, at real models' head shapes.

`pytest tests/metal/test_recurrent_code.py -s` prints the figures.
"""

from collections import Counter
from typing import NamedTuple

import mlx.core as mx
import pytest

import mlxkernels as mk
from mlxkernels.metal import sim
from tests.support.cases import full
from tests.support.limits import kernel_name, state_width
from tests.support.recurrent_shapes import (
    MAIN_SHAPES,
    OTHER_SHAPES,
    delta,
    forward_code,
    launches_of,
    mean_width,
    ssd,
    table_row,
    title,
)

pytestmark = [pytest.mark.usefixtures("gpu_clang"), pytest.mark.all_kernels]


class Limit(NamedTuple):
    """The worst that a kernel may show at any of the shapes below."""

    branches: int  # divergent ones in the main loop. Each guards the stores of a token or a state
    all_branches: int  # divergent ones in the whole kernel
    waits: int  # in the main loop
    bfloat16_width: float  # the mean bytes of a load, in the whole kernel
    float32_width: float | None = None  # None for nax, which is never chosen for float32


LIMITS = {
    "gated_delta_prepare": Limit(1, 6, 4, 5.5, 11.4),
    "gated_delta_nax": Limit(2, 2, 20, 11.7),
    "gated_delta_simdgroup": Limit(1, 1, 14, 12.0, 14.6),
    "gated_delta_sequential": Limit(2, 2, 34, 10.0, 15.7),
    "gated_delta_simdgroup_sweep": Limit(1, 1, 13, 9.3, 13.1),
    "gated_delta_simdgroup_keys": Limit(21, 21, 38, 4.1, 5.4),
    "gated_delta_sequential_sweep": Limit(2, 5, 4, 9.9, 14.8),
    "gated_delta_sequential_keys": Limit(0, 1, 37, 3.1, 4.0),
    "gated_delta_product_sequential": Limit(2, 2, 5, 14.3, 15.4),
    "rwkv7_prepare": Limit(1, 5, 3, 10.6, 16.0),
    "rwkv7_simdgroup": Limit(1, 1, 12, 14.3, 14.3),
    "rwkv7_sequential": Limit(2, 2, 4, 14.3, 14.3),
    "rwkv7_sweeps": Limit(2, 5, 4, 14.3, 14.3),
    "rwkv7_keys": Limit(0, 1, 22, 4.3, 4.0),
    "linear_scan_sequential": Limit(0, 1, 19, 2.9, 4.0),
    "linear_scan_gradients": Limit(0, 1, 44, 2.8, 4.0),
    "ssd_prepare": Limit(0, 2, 1, 10.5, 12.7),
    "ssd_simdgroup": Limit(1, 1, 13, 10.5, 11.8),
    "mamba_sequential": Limit(2, 2, 11, 4.0, 6.4),
    "ssd_sweep": Limit(1, 1, 11, 12.7, 12.7),
    "ssd_gradients": Limit(0, 24, 19, 6.4, 6.4),
    "mamba_sweep": Limit(0, 1, 2, 10.0, 10.0),
    "mamba_gradients": Limit(7, 9, 18, 4.0, 4.0),
    "causal_conv1d_convolve": Limit(0, 1, 7, 10.1, 16.0),
    "causal_conv1d_taps": Limit(0, 1, 9, 9.6, 16.0),
    "causal_conv1d_inputs": Limit(0, 1, 2, 12.0, 16.0),
}
KEYS = "gated_delta_simdgroup_keys"


def in_both_dtypes(main, others):
    """Only the main cases in bfloat16 are in the quick suite."""
    return [
        *((*case, "bfloat16") for case in main),
        *(full(*case, "bfloat16") for case in others),
        *(full(*case, "float32") for case in main + others),
    ]


def file_of(launch):
    return max((name for name in LIMITS if kernel_name(launch).startswith(name)), key=len)


def loads_of_the_delta_rule(dtype, per_key):
    """How many of each width the kernel for the keys' gradients makes."""
    launches = launches_of(
        *delta(getattr(mx, dtype), per_key=per_key), lambda row: row.variant == "simdgroup"
    )
    (launch,) = (x for x in launches if file_of(x) == KEYS)
    return Counter(sim.generated_code(launch).whole.loads)


@pytest.mark.parametrize(
    ("make", "sizes", "dtype"), in_both_dtypes(MAIN_SHAPES, OTHER_SHAPES), ids=title
)
def test_every_kernel_is_within_its_limits(make, sizes, dtype):
    op, case = make(getattr(mx, dtype), **sizes)
    launches = launches_of(op, case, lambda row: row.variant != "nax" or dtype != "float32")
    assert launches
    print(f"\n{op.__name__}, {title(sizes)}, {dtype}. Branches and waits are the main loop's.")
    for launch in launches:
        code, limit = sim.generated_code(launch), LIMITS[file_of(launch)]
        print(report := table_row(file_of(launch), code))
        assert code.spilled_bytes == 0, report
        assert code.main_loop.divergent_branches <= limit.branches, report
        assert code.whole.divergent_branches <= limit.all_branches, report
        assert code.main_loop.waits <= limit.waits, report
        if op is mk.gated_linear_attention and file_of(launch) == KEYS:
            # It leaves out some of the delta rule's wide loads, which lowers its mean.
            most = loads_of_the_delta_rule(dtype, sizes.get("per_key", True))
            assert Counter(code.whole.loads) <= most, report
        else:
            assert mean_width(code.whole) >= getattr(limit, f"{dtype}_width"), report


@pytest.mark.parametrize(
    ("make", "sizes", "variant", "simdgroups"),
    [
        (delta, {}, "sequential", 512),
        (delta, {"per_key": True}, "sequential", 1024),
        (delta, {}, "simdgroup", 512),
        (delta, {}, "nax", 256),
        (ssd, {"T": 1}, "sequential", 5120),
    ],
    ids=title,
)
@pytest.mark.parametrize("dtype", ["bfloat16", full("float16")])
def test_a_forward_kernel_fills_a_gpu_and_loads_its_state_widely(
    make, sizes, variant, simdgroups, dtype
):
    op, case = make(getattr(mx, dtype), **sizes)
    code = forward_code(op, case, variant)
    assert code.simdgroups >= simdgroups
    assert state_width(code, case["initial_state"]) >= 16


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(delta, {"T": 1, "Dk": 1, "Dv": 2**18 + 1}), (ssd, {"T": 1, "H": 3, "P": 2**22, "N": 1})],
    ids=title,
)
def test_a_token_too_wide_for_32_bit_offsets_is_refused(gpu, make, sizes):
    op, case = make(mx.float32, **sizes)
    with pytest.raises(mk.UnsupportedError, match=f"up to {2**23}"):
        op(**case, backend="metal")
