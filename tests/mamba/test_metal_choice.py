"""Which Metal kernel runs, its check at first use, and stepping down."""

import pytest

import mlxkernels as mk
from mlxkernels.metal import sim
from tests import arrays
from tests.gpu import FAULTS
from tests.mamba.cases import CONV, SCAN, SSD, every_op
from tests.targets import Target

METAL = Target("metal", "automatic", "mlx")


@every_op
def test_first_use_passes_and_one_token_takes_one_launch(gpu, op):
    op.check_gradients(METAL, op.make())
    op.check(METAL, op.make(T=1))
    with sim.recording() as runs:
        op.check(METAL, op.make(T=1))
    assert len(runs) == 1


@pytest.mark.parametrize(
    ("sizes", "variant"), [({}, "simdgroup"), ({"T": 15}, "sequential"), ({"P": 3}, "sequential")]
)
def test_ssd_prefill_is_chunked_where_it_fits(sizes, variant):
    case = arrays.all_to("mlx", SSD.make(**sizes))
    assert mk.explain(mk.ssd, **case, backend="metal-sim").variant == variant


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("op", "kernel", "variant"),
    [(SSD, "simdgroup", "sequential"), (SCAN, "sequential", "ops"), (CONV, "convolve", "ops")],
    ids=str,
)
def test_steps_down_past_a_bad_kernel(gpu, op, kernel, variant, fault):
    gpu.faults, case = {kernel: fault}, op.make()
    given = arrays.all_to("mlx", case)
    with pytest.warns(mk.FallbackWarning, match=FAULTS[fault][1]):
        assert mk.explain(op.function, **given).variant == variant
    METAL.assert_close(list(map(arrays.to_numpy, op.function(**given))), op.oracle(**case)[:2])
