"""The suite and the package on a GPU without simdgroup matrices or bfloat."""

import mlx.core as mx
import pytest

import mlxkernels as mk
from tests.support import gpu_features
from tests.support.cases import DELTA, SSD
from tests.support.gpu_features import NO_BFLOAT, NO_MATRICES, NO_NAX
from tests.support.targets import Target

SEQUENTIAL, SIMDGROUP, AUTOMATIC = (
    Target("metal", variant, "mlx") for variant in ("sequential", "simdgroup", "automatic")
)


@pytest.mark.parametrize(
    ("has_matrices", "has_bfloat", "missing"),
    [
        (True, True, []),
        (False, True, [NO_MATRICES]),
        (True, False, [NO_BFLOAT]),
        (False, False, [NO_MATRICES, NO_BFLOAT]),
    ],
)
def test_tiny_kernels_find_what_is_missing(gpu, has_matrices, has_bfloat, missing):
    gpu.has_matrices, gpu.has_bfloat = has_matrices, has_bfloat
    assert gpu_features.find_missing(gpu.metal_kernel) == missing


@pytest.mark.parametrize(("silent", "missing"), [("probe_matrices", [NO_MATRICES]), ("probe", [])])
def test_zeros_count_as_missing_unless_no_kernel_works(gpu, silent, missing):
    def metal_kernel(name, **definition):
        if name.startswith(silent):
            return lambda inputs, **call: [mx.zeros_like(inputs[0])]
        return gpu.metal_kernel(name, **definition)

    assert gpu_features.find_missing(metal_kernel) == missing


@pytest.fixture
def virtual_gpu(gpu):
    gpu.has_nax = gpu.has_matrices = gpu.has_bfloat = False
    return gpu


@pytest.fixture
def _skipping(virtual_gpu, monkeypatch):
    skipping = gpu_features.skipping(virtual_gpu.metal_kernel, [NO_MATRICES, NO_BFLOAT])
    monkeypatch.setattr(mx.fast, "metal_kernel", skipping)


@pytest.mark.usefixtures("_skipping")
@pytest.mark.parametrize(
    ("route", "dtype", "reason"),
    [
        (SIMDGROUP, "float32", NO_MATRICES),
        (AUTOMATIC, "float32", NO_MATRICES),
        (SEQUENTIAL, "bfloat16", NO_BFLOAT),
    ],
    ids=str,
)
def test_a_test_skips_before_the_package_steps_down(route, dtype, reason):
    with pytest.raises(pytest.skip.Exception, match=reason):
        DELTA.check(route, DELTA.make(dtype=dtype))


@pytest.mark.full
@pytest.mark.usefixtures("_skipping")
@pytest.mark.parametrize("op", [DELTA, SSD], ids=str)
def test_the_sequential_kernels_still_run(op):
    try:
        op.check_gradients(SEQUENTIAL, op.make())
    except pytest.skip.Exception as skip:
        pytest.fail(f"It skipped: {skip}")


@pytest.mark.full
@pytest.mark.usefixtures("_skipping")
def test_stepping_down_from_a_sequential_kernel_still_warns(virtual_gpu):
    virtual_gpu.faults = {"sequential": "wrong"}
    with pytest.raises(mk.FallbackWarning, match="sequential kernel disagrees"):
        DELTA.check(AUTOMATIC, DELTA.make(T=9))


@pytest.mark.full
@pytest.mark.parametrize("op", [DELTA, SSD], ids=str)
def test_outside_the_suite_the_package_steps_down(virtual_gpu, calls, op):
    with pytest.warns(mk.FallbackWarning, match="simdgroup .*does not build"):
        op.check_gradients(AUTOMATIC, op.make())
    assert {call.variant for call in calls} == {"sequential"}


@pytest.mark.parametrize(
    ("kernel", "missing", "reason"),
    [
        ("steel_gemm_fused_nn_float32", [NO_MATRICES, NO_BFLOAT], NO_MATRICES),
        ("rmsbfloat16", [NO_MATRICES, NO_BFLOAT], NO_BFLOAT),
        ("rmsbfloat16", [NO_MATRICES], None),
        ("arangefloat32", [NO_MATRICES, NO_BFLOAT], None),
    ],
)
def test_only_a_missing_feature_excuses_a_kernel_of_mlx(kernel, missing, reason):
    error = RuntimeError(f"[metal::Device] Unable to load kernel {kernel}\n")
    assert gpu_features.reason_behind(error, missing) == reason


@pytest.mark.parametrize(
    ("reason", "route", "is_allowed"),
    [
        (NO_NAX, None, True),
        (NO_MATRICES, SIMDGROUP, True),
        (NO_BFLOAT, SEQUENTIAL, True),
        (NO_MATRICES, SEQUENTIAL, False),
        ("needs an Apple GPU, and MLX finds no Metal", SIMDGROUP, False),
    ],
    ids=str,
)
def test_which_skips_require_metal_allows(reason, route, is_allowed):
    assert gpu_features.may_skip(f"Skipped: {reason}", route) == is_allowed
