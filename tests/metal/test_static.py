"""The static pass: on every kernel of ours, and on planted faults."""

from pathlib import Path

import mlx.core as mx
import pytest

import mlxkernels as mk
import mlxkernels.metal
from mlxkernels.metal import sim
from mlxkernels.metal.sim.lint import lint
from mlxkernels.ops.explain import call_of
from mlxkernels.runtime import dispatch, registry
from tests.support import arrays, expert_cases, layer_cases, rowwise_shapes
from tests.support.cases import CONV, GLA, LINEAR_SCAN, PRODUCT, RWKV, SCAN, SSD, full
from tests.support.delta_cases import OP, make
from tests.support.launching import launch_if_supported


def our_calls(dtype, small):
    """Small ones have inputs of under eight elements."""
    for per_key in (False, True):
        sizes = [{"T": 1, "Hv": 1}, {"T": 1, "Hv": 1, "Dk": 2, "Dv": 2}] if small else [{}]
        for size in sizes:
            case = make(dtype=dtype, per_key=per_key, masked=True, **size)
            yield OP, case | {"beta": case["beta"].astype(case["q"].dtype), "qk_l2norm": per_key}
    tiny = {"T": 1, "rows": 1} if small else {}
    for op, sizes in [
        (SCAN, {"D": 6, "N": 1} if small else {}),
        (SSD, {"H": 1, "G": 1, "N": 8} if small else {}),
        (SSD, {"H": 1, "G": 1, "N": 2, "P": 2} if small else {"N": 256, "P": 16}),
        (CONV, {"C": 2, "K": 2} if small else {}),
        (GLA, {"Hv": 1} if small else {}),
        (PRODUCT, {"Hv": 1, "Dk": 2, "Dv": 2} if small else {}),
        (RWKV, {"H": 1, "Dk": 2, "Dv": 2} if small else {}),
        (LINEAR_SCAN, {"D": 2} if small else {}),
    ]:
        yield op.function, op.make(dtype=dtype, **tiny, **sizes)


def layer_calls(dtype, small):
    for make_layer in layer_cases.MAIN.values():
        yield make_layer(dtype=dtype, T=1, rows=1) if small else make_layer(dtype=dtype)


def use_caches(dtype, small):
    k = mx.zeros((1, 1 if small else 40, 1, 32), getattr(mx, dtype))
    for format, splits in [("bfloat16", 1), ("fp8", 2), ("int4", 1)]:
        rope = mk.Rope(dims=2 if small else 32)
        cache = mk.KVCache(1, 1, 32, format=format, page_size=2, rope=rope, backend="metal-sim")
        cache.append(k, k)
        cache.attend(k, num_splits=splits)
    mk.attention(*[k[..., :2]] * 3, backend="metal-sim")


def our_programs(dtype, small):
    with sim.dry_run() as launches:
        use_caches(dtype, small)
        for call in rowwise_shapes.calls(dtype, small):
            dispatch.run(call._replace(backend="metal-sim"))
        for op, case in our_calls(dtype, small):
            call = call_of(op, **arrays.all_to("mlx", case))
            for row in registry.backend("metal-sim").table:
                if row.op is call.op:
                    launch_if_supported(row, call)
        for layer in layer_calls(dtype, small):
            for row in registry.backend("metal-sim").own_rows(layer.op, "forward"):
                launch_if_supported(row, layer.call())
        for call in expert_cases.calls_of_each_form(dtype, T=1 if small else 8):
            dispatch.run(call)
    return list(dict.fromkeys(launch.program for launch in launches))


@pytest.mark.parametrize("dtype", ["bfloat16", full("float16"), full("float32")])
@pytest.mark.parametrize("small", [False, True], ids=["device", "constant"])
@pytest.mark.all_kernels
def test_our_kernels_pass(clang, dtype, small):
    for kernel in our_programs(dtype, small):
        assert (
            "bool* mask" not in kernel.source or ("constant bool* mask" in kernel.source) == small
        )
        assert sim.check(kernel) == []


def test_no_kernel_is_left_out_and_only_nax_needs_metal_4():
    programs = our_programs("float32", False)
    for path in Path(mlxkernels.metal.__file__).parent.rglob("*.metal"):
        assert any(f"mk_{path.parent.name}_{path.stem}_" in kernel.name for kernel in programs)
    for kernel in programs:
        assert lint(kernel.source) == []
        assert ("MetalPerformancePrimitives" in kernel.source) == ("_nax_" in kernel.name)


def planted(body, header="", size=8):
    source = f"const uint i = thread_position_in_grid.x;\n{body}"
    with sim.dry_run() as launches:
        sim.metal_kernel("p", ["x"], ["y"], source, header)(
            inputs=[mx.zeros(size)],
            output_shapes=[(8,)],
            output_dtypes=[mx.float32],
            grid=(8, 1, 1),
            threadgroup=(8, 1, 1),
        )
    return launches[0].program


def test_a_device_pointer_fails_only_in_the_small_signature(clang):
    body = "const device float* p = x; y[i] = p[0];"
    assert sim.check(planted(body)) == []
    assert "cannot initialize" in sim.check(planted(body, size=7))[0]


@pytest.mark.parametrize(
    "body",
    [
        "const thread float* p = x;",
        "threadgroup float t[8]; device float* p = t;",
        "threadgroup float t[8]; auto p = i > 0 ? y : t;",
        "auto p = reinterpret_cast<threadgroup float*>(y);",
        "auto p = (threadgroup float*)y;",
    ],
)
def test_mixed_address_spaces(clang, body):
    (problem,) = sim.check(planted(body))
    assert "error" in problem


@pytest.mark.parametrize(
    ("header", "body", "rule"),
    [
        ("", "long long n = 0;", "no such type"),
        ("#include <cmath>", "", "no C++ standard library"),
        ("", "auto f = [&](int a) { return a; };", "lambdas"),
        ("", "goto end; end:;", "keyword"),
        ("void main() {}", "", "named main"),
        ("struct A {}; struct B : A {};", "", "derived"),
        ("consteval int f() { return 1; }", "", "C++17"),
        ("", "float half = 0.5f;", "reserved"),
        ("", "int fragment = 0;", "reserved"),
        ("", "float a = 0.0f; float* p = &a;", "needs an address space"),
        ("void f(const float &a) {}", "", "needs an address space"),
        ("", "threadgroup float t[2] = {};", "no initialiser"),
        ("void f() { threadgroup float t[2]; }", "", "belongs in the kernel body"),
        ("constexpr int kSize = 4;", "", "must be constant"),
        ("namespace a { float table[2] = {1, 2}; }", "", "must be constant"),
        ("struct A { int f() const { return 1; } };", "", "trailing address space"),
        (
            "",
            "op.get_destination_cooperative_tensor<decltype(a), B, float>();",
            "remove_addrspace_t",
        ),
    ],
)
def test_lint(header, body, rule):
    (problem,) = lint(planted(body, header + "\n").source)
    assert rule in problem


def test_lint_names_a_line_once():
    assert len(lint(planted("double a = double(1) + double(2);").source)) == 1


def test_lint_passes_the_legal_twins():
    header = """
        // A comment may say double, new or kernel.
        constant constexpr int kSize = 4;
        struct A { int f() const thread { return kSize * 2; } static int g() { return 1; } };
        void f(threadgroup float* t, const thread float& a) {}
    """
    assert lint(planted("threadgroup float t[2]; y[i] = t[0] * x[i];", header).source) == []
