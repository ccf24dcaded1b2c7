"""The simulator proves itself on kernels that are known to be right on Apple GPUs."""

import functools

import numpy as np
import pytest

from mlxkernels.metal import sim
from tests.metal import upstream
from tests.support import arrays
from tests.support.cases import SSD
from tests.support.delta_cases import OP, make
from tests.support.oracle import relative_rms
from tests.support.oracles import gated_delta as oracle
from tests.support.targets import Target


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("packed", {}),
        ("packed", {"dtype": "bfloat16"}),
        ("one-row", {"dtype": "float16"}),
        ("one-row", {"per_key": True, "masked": True}),
        ("simdgroup", {}),
        ("simdgroup", {"dtype": "bfloat16"}),
        ("nax", {}),
    ],
)
def test_upstream_kernel_gives_the_oracles_result(name, options):
    case = make(T=37, B=2, Dk=128, Dv=64, **options)
    results = [arrays.to_numpy(x) for x in upstream.run(name, arrays.all_to("mlx", case))]
    Target("metal-sim", name, "mlx").assert_close(results, oracle.gated_delta(**case))


@pytest.mark.full
def test_upstream_ssm_kernel_gives_the_oracles_result():
    case = SSD.make(T=1, N=64, extras=("D", "dt_bias", "dt_softplus")) | {"mask": None}
    given = {name: x for name, x in case.items() if isinstance(x, np.ndarray)}
    results = [arrays.to_numpy(x) for x in upstream.ssm_step(**arrays.all_to("mlx", given))]
    Target("metal-sim", "sequential", "mlx").assert_close(results, SSD.oracle(**case)[:2])


def test_nax_operands_lose_their_low_bits():
    case = make(T=37, B=2, Dk=128, Dv=64)
    y, _ = upstream.run("nax", arrays.all_to("mlx", case))
    assert relative_rms(y, oracle.gated_delta(**case)[0]) > 1e-4


def test_a_barrier_taken_out_of_upstream_is_missed():
    case = arrays.all_to("mlx", make(T=37, B=2, Dk=128, Dv=64))
    upstream.run("simdgroup", case, lockstep=False)
    with pytest.raises(sim.SimulatorError, match="missing barrier"):
        upstream.run(
            "simdgroup", case, edit=lambda text: text.replace("simdgroup_barrier", "(void)")
        )


@pytest.mark.parametrize(
    ("chunk_size", "per_key", "most"),
    [
        (1, False, (71_216, 0, 44, 0)),
        (1, True, (137_056, 0, 128, 0)),
        (8, False, (17_207, 104.5, 2, 0)),
        (16, False, (5_455, 134.625, 0.5, 1)),
    ],
)
@pytest.mark.all_kernels
def test_ours_do_no_more_work_than_the_manual_says(chunk_size, per_key, most):
    """Compilers differ slightly in the loads that they keep."""
    run = functools.partial(OP, backend="metal-sim", chunk_size=chunk_size)
    counts = upstream.counted_work(lambda case: run(**case), per_key)
    assert (np.array(counts) <= 1.05 * np.array(most)).all(), counts
