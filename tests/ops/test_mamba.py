"""The forms, options and sizes that each op has of its own."""

import itertools

import numpy as np
import pytest

import mlxkernels as mk
from tests.support import arrays
from tests.support.cases import CONV, EXTRAS, SCAN, SSD, full
from tests.support.targets import AUTOMATIC, NATIVE

TARGETS = AUTOMATIC
FORMS = ("constant", "variable", "grouped")
MIXES = list(itertools.product(FORMS, FORMS))
SUBSETS = [subset for n in range(5) for subset in itertools.combinations(EXTRAS, n)]

not_metal = pytest.mark.targets(where=lambda t: t.variant in ("xla", "ops"))
# Elsewhere a new shape or option costs a compile, so those targets wait for the long grid.
kernels = pytest.mark.targets(quick=lambda t: t.kind == "mlx" and t.backend != "mlx")


@pytest.mark.parametrize(("B", "C"), MIXES)
def test_every_mix_of_B_and_C(target, B, C):
    SCAN.check_gradients(target, SCAN.make(T=37, B=B, C=C))


@pytest.mark.targets(where=lambda target: target.variant == "xla" or target.jit)
def test_constant_B_and_C_in_a_jax_program(target):
    SCAN.check_gradients(target, SCAN.make(T=37, B="constant", C="constant"))


@kernels
@pytest.mark.parametrize("op", [SCAN, SSD], ids=str)
@pytest.mark.parametrize("extras", SUBSETS, ids="+".join)
def test_every_subset_of_options(target, op, extras):
    op.check_gradients(target, op.make(T=19, extras=extras))


@not_metal
@pytest.mark.parametrize(("B", "C"), [("constant", "grouped")])
def test_complex(target, B, C):
    SCAN.check_gradients(target, SCAN.make(T=37, B=B, C=C, is_complex=True))


@pytest.mark.full
@pytest.mark.parametrize("extras", [(), EXTRAS], ids=["bare", "all-options"])
@pytest.mark.parametrize("dtype", arrays.DTYPES)
@pytest.mark.parametrize(("B", "C"), MIXES)
class TestGrid:
    def test_real(self, target, B, C, dtype, extras):
        SCAN.check_gradients(target, SCAN.make(T=71, B=B, C=C, dtype=dtype, extras=extras))

    @not_metal
    def test_complex(self, target, B, C, dtype, extras):
        case = SCAN.make(T=71, B=B, C=C, dtype=dtype, extras=extras, is_complex=True)
        SCAN.check_gradients(target, case)


@pytest.mark.parametrize("kind", ["numpy", "mlx"])
def test_complex_A_alone_is_served_automatically(kind):
    case = SCAN.make(T=5) | {"A": SCAN.make(is_complex=True)["A"]}
    results = list(map(arrays.to_numpy, mk.selective_scan(**arrays.all_to(kind, case))))
    SCAN.assert_results(NATIVE, case, results, SCAN.oracle(**case)[:2])


@kernels
@pytest.mark.parametrize(("D", "N"), [(6, 1), (402, 16), full(6, 65), full(42, 256)])
def test_scan_sizes(target, D, N):
    SCAN.check_gradients(target, SCAN.make(T=19, rows=1, D=D, N=N))


@kernels
@pytest.mark.parametrize(
    ("H", "P", "G", "N"),
    [
        (1, 80, 1, 16),
        (10, 3, 2, 5),
        full(1, 1, 1, 1),
        full(2, 8, 2, 8),
        full(2, 37, 1, 130),
        *(full(2, P, 1, N) for P in (32, 64, 80, 128) for N in (16, 64, 128, 256)),
    ],
)
def test_ssd_sizes(target, H, P, G, N):
    case = SSD.make(T=35, rows=1, H=H, P=P, G=G, N=N)
    case["D"] = np.random.default_rng(0).standard_normal((H, P), np.float32)
    SSD.check_gradients(target, case)
    SSD.check(target, SSD.make(T=1, rows=1, H=H, P=P, G=G, N=N) | {"mask": None})


@kernels
@pytest.mark.parametrize("limit", [(0.05, 0.15), (0.1, 0.1), (-np.inf, np.inf)], ids=str)
def test_time_step_limits(target, limit):
    SSD.check_gradients(target, SSD.make() | {"dt_limit": limit})


@kernels
def test_a_negative_time_step_is_raised_to_zero_by_default(target):
    case = SSD.make(extras=())
    SSD.check_gradients(target, case | {"dt": case["dt"] - np.float32(0.1)})


@kernels
@pytest.mark.parametrize(("C", "K"), [(1, 2), (300, 3), full(5, 9), full(33, 32)])
def test_convolution_sizes(target, C, K):
    CONV.check_gradients(target, CONV.make(C=C, K=K))


@pytest.mark.targets(where=lambda target: not target.has_gpu_kernels)
@pytest.mark.parametrize("K", [1, full(64)])
def test_taps_beyond_metal(target, K):
    CONV.check_gradients(target, CONV.make(T=9, C=3, K=K))
