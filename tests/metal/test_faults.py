"""Each fault that is planted in a small kernel is caught, and its mended twin passes."""

import mlx.core as mx
import numpy as np
import pytest

from mlxkernels.metal import sim

START = "const uint i = thread_position_in_grid.x, lane = thread_index_in_simdgroup;\n"
GROUP_BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SIMD_BARRIER = "simdgroup_barrier(mem_flags::mem_threadgroup);"
SHARE = "threadgroup float t[64]; t[i] = x[i];"
MATRIX = "simdgroup_float8x8 m = make_filled_simdgroup_matrix<float, 8>(1.0f);"
X = np.arange(64, dtype=np.float32)


def run(body, header="", threads=64, group=64, **options):
    kernel = sim.metal_kernel("planted", ["x"], ["y"], START + body, header)
    shapes = {"output_shapes": [(64,)], "output_dtypes": [mx.float32]}
    (y,) = kernel(
        inputs=[mx.array(X)], grid=(threads, 1, 1), threadgroup=(group, 1, 1), **shapes, **options
    )
    return np.array(y)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{SHARE} {GROUP_BARRIER} y[i] = t[63 - i];", X[::-1]),
        (f"{SHARE} {SIMD_BARRIER} y[i] = t[i ^ 1];", X[np.arange(64) ^ 1]),
        ("y[i] = simd_sum(x[i]);", np.repeat([496, 1520], 32)),
        ("y[i] = simd_max(x[i]) - simd_min(x[i]);", np.full(64, 31)),
        ("y[i] = simd_prefix_exclusive_sum(1);", X % 32),
        ("y[i] = simd_shuffle_down(x[i], 2);", np.where(X % 32 < 30, X + 2, X)),
        ("y[i] = x_shape[0] + x_strides[0] + x_ndim;", np.full(64, 66)),
        (f"{MATRIX} simdgroup_multiply(m, m, m); y[i] = m.thread_elements()[1];", np.full(64, 8)),
    ],
)
def test_sound_kernel(body, expected):
    np.testing.assert_array_equal(run(body), expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] = x[i + 1];", r"read at byte 256 of `x`, which has 256, in thread \(63, 0, 0\)"),
        ("y[int(i) - 1] = x[i];", "out-of-bounds write at byte -4 of `y`"),
        ("y[i] = x[size_t(i + 1) << 40];", "far from any buffer"),
        ("const_cast<device float*>(x)[i] = 1.0f;", "write to the input `x`"),
        ("float own[4] = {}; own[int(x[5])] = 1.0f; y[i] = own[i % 4];", "index into an array"),
        (f"{SHARE} threadgroup float* p = t; p[i + 64] = 0.0f;", "of a threadgroup variable"),
        (f"{SHARE} y[i] = t[i ^ 1];", "missing barrier"),
        (f"{SHARE} const float s = simd_sum(1.0f); y[i] = s * t[i ^ 1];", "missing barrier"),
        (f"{SHARE} {SIMD_BARRIER} y[i] = t[i ^ 32];", "missing barrier"),
        (f"{SHARE} threadgroup_barrier(mem_flags::mem_none); y[i] = t[i ^ 32];", "missing barrier"),
        (f"{SHARE} {GROUP_BARRIER} y[i] = t[i ^ 32]; t[i] = 0.0f;", "missing barrier"),
        ("y[0] = x[i];", "a race: `y` depends on the order"),
        ("if (lane == 0) y[0] = x[i];", "a race: `y` depends on the order"),
        (f"if (i < 32) {GROUP_BARRIER}", "do not reach the same threadgroup barrier"),
        ("if (lane < 9) y[i] = simd_sum(x[i]);\nelse y[i] = simd_max(x[i]);", "divergent lanes"),
        (f"{MATRIX} if (lane < 31) simdgroup_multiply(m, m, m);", "needs all 32 lanes"),
        ("threadgroup float a[4096]; threadgroup float b[4097];", "over the limit of 32768"),
        ("y[i] = 7 / int(x[i]);", "division by zero"),
        ("bfloat b = x[i];", "does not compile"),
        ("y[i] = max(x[i], 1);", "does not compile"),
        ("double d = x[i];", "does not compile"),
        ("float own[i + 1];", "does not compile"),
        ("// \N{GREEK SMALL LETTER BETA}", "not ASCII"),
    ],
)
def test_planted_fault(body, message):
    with pytest.raises(sim.SimulatorError, match=message):
        run(body)


@pytest.mark.parametrize(
    "body",
    [
        "if (i < 32) y[i] = 1.0f;",
        f"threadgroup float t[64]; if (i < 32) t[i] = 1.0f; {GROUP_BARRIER} y[i] = t[i];",
        "simdgroup_float8x8 m; y[i] = i < 32 ? 1.0f : m.thread_elements()[0];",
        "if (i >= 32 && lane % 2) return; y[i] = simd_shuffle_xor(1.0f, 1);",
    ],
)
def test_what_was_never_written_is_nan(body):
    np.testing.assert_array_equal(run(body), np.repeat([1.0, np.nan], 32))


def test_init_value():
    np.testing.assert_array_equal(run("if (i < 32) y[i] = 1.0f;", init_value=2), X // 32 + 1)


def test_the_last_threadgroup_may_be_partial():
    sizes = run("y[i] = threads_per_threadgroup.x + threadgroup_position_in_grid.x;", group=48)
    np.testing.assert_array_equal(sizes, np.repeat([48, 17], [48, 16]))


def test_launch_limits():
    with pytest.raises(sim.SimulatorError, match="1025 threads a group, over the limit of 1024"):
        run("", threads=2048, group=1025)
    names = [f"x{i}" for i in range(31)]
    with pytest.raises(sim.SimulatorError, match="32 buffers, over the limit of 31"):
        sim.metal_kernel("many", names, ["y"], START)(
            inputs=[mx.zeros(8)] * 31,
            output_shapes=[(1,)],
            output_dtypes=[mx.float32],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )


def test_tensor_op_shapes_are_checked():
    body = """
        constexpr auto shape = mpp::tensor_ops::matmul2d_descriptor(16, 16, 16, false, false, true);
        mpp::tensor_ops::matmul2d<shape, metal::execution_simdgroup> product;
    """
    with pytest.raises(sim.SimulatorError, match="at least one must be 32"):
        run(body, "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>\n")


def test_counts():
    body = f"{MATRIX} simdgroup_multiply(m, m, m); {GROUP_BARRIER} y[i] = simd_sum(x[i]);"
    with sim.recording() as runs:
        run(body)
    assert [r.counts for r in runs] == [sim.Counts(512, matrix_ops=2, shuffles=2, barriers=2)]


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_16_bit_types_round_as_mlx_does(dtype):
    random = np.random.default_rng(0)
    x = (random.integers(-4096, 4096, 4096) * 2.0 ** random.integers(-40, 8, 4096)).astype("f")
    x[:3] = np.inf, np.nan, 65520
    source = START + "narrow[i] = static_cast<T>(x[i]); wide[i] = narrow[i];"
    narrow, wide = sim.metal_kernel("round", ["x"], ["narrow", "wide"], source)(
        inputs=[mx.array(x)],
        template=[("T", dtype)],
        output_shapes=[x.shape] * 2,
        output_dtypes=[dtype, mx.float32],
        grid=(4096, 1, 1),
        threadgroup=(64, 1, 1),
    )
    expected = mx.array(x).astype(dtype).astype(mx.float32)
    np.testing.assert_array_equal(narrow.astype(mx.float32), expected)
    np.testing.assert_array_equal(wide, expected)
