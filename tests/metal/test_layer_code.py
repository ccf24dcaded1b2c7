"""The code that a GPU's compiler makes of the layers' kernels, at the sizes of real models."""

from typing import NamedTuple

import pytest

from mlxkernels.metal import sim
from mlxkernels.runtime import dispatch
from tests.support.cases import full
from tests.support.layer_cases import FORMS
from tests.support.layer_shapes import MORE, ONLY_STEPS, REAL
from tests.support.limits import assert_within_limits, kernel_name, state_width

pytestmark = [pytest.mark.usefixtures("gpu_clang"), pytest.mark.all_kernels]


class Limit(NamedTuple):
    branches: int  # divergent ones in the main loop. Each guards the stores of a token or a state
    all_branches: int
    simdgroups: int  # the fewest, at batch 1
    reads_state: bool = False


LIMITS = {
    "delta_step": Limit(1, 8, 256, reads_state=True),
    "delta_inputs": Limit(0, 6, 256),
    "mamba2_step": Limit(2, 5, 1024, reads_state=True),
    "mamba2_inputs": Limit(0, 5, 128),
    "gated_norm": Limit(0, 6, 1),
    "mamba_convolution": Limit(0, 1, 64),
    "mamba_scan": Limit(3, 3, 512, reads_state=True),
    "gated_convolution": Limit(0, 2, 16),
    "lightning_step": Limit(5, 10, 64),
}


@pytest.mark.parametrize("dtype", ["bfloat16", full("float32")])
@pytest.mark.parametrize("T", [1, full(8), 128])
@pytest.mark.parametrize("form", [*REAL, *map(full, MORE)])
def test_a_layers_kernels(form, T, dtype):
    layer = FORMS[form](T=T, rows=1, dtype=dtype, **(REAL | MORE)[form]).changed(mask=None)
    with sim.dry_run() as launches:
        dispatch.run(layer.call("metal-sim"))
    ours = [launch for launch in launches if kernel_name(launch).startswith("layers_")]
    assert ours or (form in ("plamo2 scan", *ONLY_STEPS) and T == 128)  # these run in parts
    for launch in ours:
        limit = next(x for name, x in LIMITS.items() if name in kernel_name(launch))
        code = assert_within_limits(
            launch, branches=limit.branches, load_width=0, simdgroups=limit.simdgroups
        )
        assert code.whole.divergent_branches <= limit.all_branches
        if limit.reads_state:
            assert state_width(code, layer.call("metal-sim").inputs.state) == 16
        if launch.threadgroup[1] > 12:
            assert code.registers <= 104  # or an M1 would refuse so large a threadgroup


@pytest.mark.parametrize("dtype", ["bfloat16", full("float32")])
@pytest.mark.parametrize(
    ("form", "T"),
    [
        ("qwen3_5", 1),
        ("qwen3_5", 8),
        ("kimi_linear", 1),
        full("kimi_linear", 8),
        ("olmo_hybrid", 1),
    ],
)
def test_the_narrow_delta_step_fits_256_threads(form, T, dtype):
    layer = FORMS[form](T=T, rows=1, dtype=dtype, **(REAL | MORE)[form]).changed(mask=None)
    with sim.dry_run() as launches:
        dispatch.run(call := layer.call("metal-sim", "narrow_step"))
    (launch,) = launches
    assert launch.threadgroup == (32, 8, 1)
    code = assert_within_limits(launch, branches=1, load_width=0, simdgroups=240)
    assert code.whole.divergent_branches <= LIMITS["delta_step"].all_branches
    assert state_width(code, call.inputs.state) == 16
