"""The code that a GPU's compiler makes of the recurrent kernels, at real models' head shapes.

`pytest tests/sim/test_recurrent_code.py -s` prints the figures.
"""

from typing import NamedTuple

import mlx.core as mx
import pytest

import mlxkernels as mk
from mlxkernels.metal import sim
from mlxkernels.ops.explain import call_of
from mlxkernels.runtime import registry
from tests.contract.cases import full
from tests.sim.launching import launch_if_supported
from tests.sim.limits import kernel_name, state_width

pytestmark = [pytest.mark.usefixtures("gpu_clang"), pytest.mark.all_kernels]

T = 64


class Limit(NamedTuple):
    """The worst that a kernel may show at any of the shapes below."""

    branches: int  # divergent ones in the main loop. Each guards the stores of a token or a state
    all_branches: int  # divergent ones in the whole kernel
    waits: int  # in the main loop
    bfloat16_width: float  # the mean bytes of a load, in the whole kernel
    float32_width: float | None = None  # None for nax, which is never chosen for float32


LIMITS = {
    "gated_delta_prepare": Limit(1, 6, 4, 5.5, 11.4),
    "gated_delta_nax": Limit(2, 2, 21, 14.0),
    "gated_delta_simdgroup": Limit(1, 1, 14, 12.0, 14.6),
    "gated_delta_sequential": Limit(2, 2, 34, 10.0, 15.7),
    "gated_delta_simdgroup_sweep": Limit(1, 1, 13, 9.3, 13.1),
    "gated_delta_project": Limit(0, 16, 29, 4.3, 5.6),
    "gated_delta_simdgroup_keys": Limit(0, 0, 1, 3.6, 4.5),
    "gated_delta_sequential_sweep": Limit(2, 5, 4, 9.9, 14.8),
    "gated_delta_sequential_keys": Limit(0, 1, 37, 3.1, 4.0),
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


def delta(dtype, T=T, Dk=128, Dv=128, per_key=False, qk_l2norm=False):
    keys, gates = mx.zeros((1, T, 16, Dk), dtype), (1, T, 32)
    case = {"q": keys, "k": keys, "v": mx.zeros((*gates, Dv), dtype)}
    case |= {"gamma": mx.zeros((*gates, Dk) if per_key else gates), "beta": mx.zeros(gates, dtype)}
    case["initial_state"] = mx.zeros((1, 32, Dv, Dk))
    return mk.gated_delta_update, case | ({"qk_l2norm": True} if qk_l2norm else {})


def ssd(dtype, T=T, H=80, P=64, N=128):
    projection, by_head = mx.zeros((1, T, 1, N), dtype), mx.ones(H)
    case = {"x": mx.zeros((1, T, H, P), dtype), "dt": mx.zeros((1, T, H), dtype), "A": -by_head}
    case |= {"B": projection, "C": projection, "D": by_head, "dt_bias": by_head}
    return mk.ssd, case | {"initial_state": mx.zeros((1, H, P, N))}


def scan(dtype, D=5120, N=16):
    values, projection = mx.zeros((1, T, D), dtype), mx.zeros((1, T, N), dtype)
    case = {"x": values, "dt": values, "z": values, "B": projection, "C": projection}
    return mk.selective_scan, case | {"A": -mx.ones((D, N)), "D": mx.ones(D)}


def convolution(dtype, C=8192, K=4):
    return mk.causal_conv1d, {"x": mx.zeros((1, T, C), dtype), "weight": mx.zeros((C, K), dtype)}


MAIN_SHAPES = [(delta, {}), (ssd, {}), (scan, {}), (convolution, {})]
WIDE_VALUES = {"Dk": 96, "Dv": 192}
OTHER_SHAPES = [
    (delta, head | decay | norm)
    for head in ({}, WIDE_VALUES)
    for decay in ({}, {"per_key": True})
    for norm in ({}, {"qk_l2norm": True})
    if head or decay or norm
] + [(ssd, {"H": 32, "P": 128, "N": N}) for N in (256, 64)]


def in_both_dtypes(main, others):
    """Only the main cases in bfloat16 are in the quick suite."""
    return [
        *((*case, "bfloat16") for case in main),
        *(full(*case, "bfloat16") for case in others),
        *(full(*case, "float32") for case in main + others),
    ]


def title(value):
    if isinstance(value, dict):
        return ",".join(f"{name}={size}" for name, size in value.items()) or "usual"
    return getattr(value, "__name__", value)


def launches_of(op, case, wanted):
    call = call_of(op, **case)
    with sim.dry_run() as launches:
        for row in registry.backend("metal-sim").table:
            if row.op is call.op and wanted(row):
                launch_if_supported(row, call)
    return launches


def file_of(launch):
    return max((name for name in LIMITS if kernel_name(launch).startswith(name)), key=len)


def mean_width(section):
    """Of all loads but the mask's, which are single bytes, and run only if there is a mask."""
    loads = {width: count for width, count in section.loads.items() if width > 1}
    return section._replace(loads=loads).load_width


def table_row(name, code):
    return (
        f"| {name} | {code.simdgroups} simdgroups | {code.registers} registers "
        f"| {code.spilled_bytes} B spilled "
        f"| {code.main_loop.divergent_branches} of {code.whole.divergent_branches} branches "
        f"| {code.main_loop.waits} waits | {mean_width(code.whole):.1f} B a load |"
    )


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
        assert mean_width(code.whole) >= getattr(limit, f"{dtype}_width"), report


def forward_code(op, case, variant):
    launches = launches_of(op, case, lambda x: (x.variant, x.direction) == (variant, "forward"))
    return sim.generated_code(launches[-1])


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
