"""The simulator proves itself on kernels that are known to be right on Apple GPUs."""

import numpy as np
import pytest

from mlxkernels.metal import sim
from tests import arrays
from tests.contract.cases import SSD
from tests.contract.delta_cases import OP, make
from tests.contract.oracles import gated_delta as oracle
from tests.contract.targets import Target
from tests.oracle import relative_rms
from tests.sim import upstream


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
    ("chunk_size", "rival", "per_key"),
    [(1, "packed", False), (1, "one-row", True), (8, "simdgroup", False), (16, "nax", False)],
)
@pytest.mark.all_kernels
def test_ours_does_less_than_upstream(chunk_size, rival, per_key):
    case = arrays.all_to("mlx", make(T=128, Dk=128, Dv=128, dtype="bfloat16", per_key=per_key))
    with sim.recording() as ours:
        OP(**case, backend="metal-sim", chunk_size=chunk_size)
    with sim.recording() as theirs:
        upstream.run(rival, case)
    ours, theirs = (np.sum([run.counts for run in runs], axis=0) / 256 for runs in (ours, theirs))
    for name, counts in (("ours", ours), (rival, theirs)):
        print(f"\n{name}, for each token and head: {sim.Counts(*counts.tolist())}", end="")
    assert ((ours < theirs) | (ours == 0)).all()
