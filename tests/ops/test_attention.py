"""`mk.attention` on every back end."""

import itertools
import re

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Inputs, Options
from mlxkernels.ops.attention.key_ranges import Window
from mlxkernels.ops.kv_quantize import declaration as kv_quantize
from mlxkernels.ops.kv_quantize.formats import Format
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call
from tests.support import arrays
from tests.support.attention_cases import MASKS, check, make, packed
from tests.support.cases import full
from tests.support.oracle import relative_rms
from tests.support.oracles import attention as oracle
from tests.support.targets import NATIVE, Target, targets_of

TARGETS = targets_of("attention")


LENGTHS = [(1, 239), (3, 130), (21, 70), (70, 21), (113, 113)]
GRID = list(itertools.product(MASKS, LENGTHS, (1, 2, 4), (None, 1, 5), arrays.DTYPES))


@pytest.mark.parametrize(
    ("mask", "lengths", "Hk", "splits", "dtype"),
    [point if i % 41 == 0 else full(*point) for i, point in enumerate(GRID)],
    ids=lambda x: re.sub(r"\W+", "_", str(x)),
)
def test_grid(target, mask, lengths, Hk, splits, dtype):
    check(target, make(*lengths, Hk=Hk, dtype=dtype, num_splits=splits, **mask))


@pytest.mark.parametrize(
    "case",
    [
        make(causal=True, softcap=2.0, scale=0.4),
        packed([0, 1, 1, 30, 33, 60], [0, 40, 45, 50, 50, 90], causal=True, dtype="bfloat16"),
        full(make(70, 21, window=(3, 0), dtype="float16")),
        full(packed([0, 9, 60], [0, 40, 90], window=(5, 5), softcap=50.0)),
    ],
    ids=["softcap", "packed", "local", "packed-local"],
)
@pytest.mark.targets(quick=bool)
def test_gradients(target, case):
    check(target, case, gradients=True)


@pytest.mark.targets(quick=lambda target: target.variant in ("xla", "ops") or target == NATIVE)
def test_many_blocks_of_which_some_are_skipped(target):
    check(target, make(300, 2100, H=2, Hk=1, D=8, B=1, window=(1100, 0)), gradients=True)


@pytest.mark.parametrize(
    ("D", "Dv"), [(7, 45), (128, 128), full(80, 80), full(192, 128), full(256, 256)]
)
@pytest.mark.parametrize("Tq", [1, 9])
def test_head_sizes(target, D, Dv, Tq):
    check(target, make(Tq, 50, H=6, D=D, Dv=Dv, B=1, causal=True))


def test_large_scores_and_rows_that_see_no_key(target):
    case = make(70, 21, causal=True, scale=30.0)
    y = target.run(mk.attention, **case, return_lse=True)[0]
    assert not y[:, :49].any()
    assert relative_rms(y, oracle.attention(**case)[0]) < 1e-4


@pytest.mark.parametrize("sizes", [{"Tq": 0}, {"Tk": 0}, {"B": 0}], ids=str)
@pytest.mark.parametrize("kind", arrays.TYPES)
def test_an_empty_array_reaches_no_kernel(calls, kind, sizes):
    case = make(**sizes)
    y, lse = map(arrays.to_numpy, mk.attention(**arrays.all_to(kind, case), return_lse=True))
    assert not calls
    np.testing.assert_equal([y, lse], list(oracle.attention(**case)[:2]))


@pytest.mark.parametrize(("D", "Dv", "Tk"), [(7, 45, 50), (128, 64, 200)])
@pytest.mark.targets(where=lambda target: target == NATIVE)
def test_gradients_at_odd_sizes_and_where_rows_see_no_key(target, D, Dv, Tk):
    check(target, make(61, Tk, H=6, D=D, Dv=Dv, causal=True), gradients=True)


def test_results_and_gradients_repeat_exactly(target):
    case = make(num_splits=3, causal=True, return_lse=True)
    weights = case["q"], case["q"][..., 0].swapaxes(1, 2)
    np.testing.assert_equal(*(target.gradients(mk.attention, weights, **case) for _ in range(2)))


@pytest.mark.parametrize(("Tq", "Tk"), [(1, 3000), (200, 3000), (300, 300)])
def test_threads_change_nothing(monkeypatch, Tq, Tk):
    case, results = make(Tq, Tk, window=(Tk - 90, 0), return_lse=True), []
    weights = case["q"], case["q"][..., 0].swapaxes(1, 2)
    for threads in ("1", "2", "32"):
        monkeypatch.setenv("MLXKERNELS_THREADS", threads)
        results.append(NATIVE.gradients(mk.attention, weights, **case))
    np.testing.assert_equal(results[1:], results[:-1])


@pytest.mark.parametrize("dtype", arrays.DTYPES)
def test_a_few_rows_on_a_cpu(dtype):
    """Bands of one to four rows, an odd number of keys, and the first size that counts as many."""
    for Tq, H in [(1, 1), (1, 2), (1, 3), (2, 7), (4, 4), (1, 17)]:
        check(NATIVE, make(Tq, 151, H, 1, D=64, Dv=96, B=1, dtype=dtype, window=(140, 0)))


@pytest.mark.parametrize("backend", ["jax", "mlx"])
@pytest.mark.parametrize("Tq", [2, 21])
def test_an_additive_mask_comes_after_the_softcap(backend, Tq):
    case = make(Tq, 150, softcap=2.0)
    bias = 3 * np.random.default_rng(1).standard_normal((2, Tq, 4, 150), "f")
    bias[..., 5::7] = -np.inf
    inputs = Inputs(*(mx.array(case[name]) for name in "qkv"), bias=mx.array(bias))
    y, lse = dispatch.run(Call(OP, inputs, Options(None, Window(None, 0), 2.0), backend))
    wanted = oracle.attention(**case, causal=True, bias=bias.swapaxes(1, 2))
    assert relative_rms(y, wanted[0]) < 1e-6
    oracle.assert_lse(lse.swapaxes(1, 2), wanted[1])


@pytest.mark.targets(where=lambda target: target.kind == "mlx")
def test_strided_views(target):
    case = make(causal=True)
    views = {n: mx.contiguous(mx.array(case[n]).T[::-1])[::-1].T for n in "qkv"}
    assert (
        relative_rms(target.call(mk.attention, **case | views), oracle.attention(**case)[0]) < 1e-6
    )


def on_metal(target):
    return target.backend.startswith("metal")


@pytest.mark.targets(where=on_metal)
@pytest.mark.parametrize(
    ("Tq", "H", "D", "Dv", "dtype", "splits"),
    [
        (1, 16, 256, 256, "bfloat16", None),
        (5, 8, 256, 256, "bfloat16", 1),
        full(1, 8, 128, 128, "float16", 128),
        full(1, 1, 1, 1, "float32", None),
        full(8, 4, 256, 256, "float32", None),
        full(40, 2, 200, 160, "float16", 3),
        full(40, 2, 256, 64, "bfloat16", 9),
        full(3, 4, 33, 97, "bfloat16", 2),
    ],
)
def test_each_way_to_share_rows_and_channels(target, Tq, H, D, Dv, dtype, splits):
    check(target, make(Tq, 270, H, 1, D, Dv, B=1, dtype=dtype, causal=True, num_splits=splits))


@pytest.mark.targets(where=lambda target: on_metal(target) or target == NATIVE)
@pytest.mark.parametrize("bits", [4, full(8)])
@pytest.mark.parametrize("Tq", [1, full(20)])
@pytest.mark.parametrize("strided", ["q", "k", full("v"), "v_scales", full("k_biases")])
def test_quantized_stores_are_read_by_any_strides(target, bits, Tq, strided):
    case = make(Tq, 45, D=128, causal=True)
    inputs = {"q": mx.array(case["q"])}
    for name in "kv":
        store = mx.quantize(mx.array(case[name]), 32, bits)
        case[name] = np.array(mx.dequantize(*store, 32, bits))
        inputs |= zip((name, f"{name}_scales", f"{name}_biases"), store, strict=True)
    inputs[strided] = mx.contiguous(inputs[strided].T).T
    options = Options(None, Window(None, 0), form=Format(bits))
    y, _ = dispatch.run(Call(OP, Inputs(**inputs), options, target.backend))
    assert relative_rms(y, oracle.attention(**case)[0]) < 1e-6


@pytest.mark.targets(where=on_metal)
def test_a_nan_between_the_ranges_of_neighbouring_queries_stays_out(target):
    """That is where the unused slots of a page lie, if one row holds several sequences."""
    case, ranges = make(2, 70, B=1), [[3, 10], [45, 61]]
    expected = [
        oracle.attention(case["q"][:, [i]], case["k"][:, a:b], case["v"][:, a:b])[0]
        for i, (a, b) in enumerate(ranges)
    ]
    for name in "kv":
        case[name][:, np.r_[:3, 10:45, 61:70]] = np.nan
    inputs = Inputs(**arrays.all_to("mlx", case), ranges=mx.array([ranges]))
    y, _ = dispatch.run(Call(OP, inputs, Options(None), target.backend))
    assert relative_rms(y, np.concatenate(expected, axis=1)) < 1e-6


@pytest.mark.parametrize(
    ("library", "compile_"), [(mx, mx.compile), (jax, jax.jit)], ids=["mlx", "jax"]
)
def test_compiled_gradients_with_traced_offsets_and_vmap(library, compile_):
    case = packed([0, 2, 2, 9], [0, 5, 6, 12], D=4, causal=True)
    given = arrays.all_to("mlx" if library is mx else "jax", case)
    y, lse, pull_back = oracle.attention(**case)

    def loss(k, offsets):
        return mk.attention(**given | {"k": k, "cu_seqlens_q": offsets}).sum()

    dk = compile_(library.grad(loss))(given["k"], given["cu_seqlens_q"])
    assert relative_rms(dk, pull_back(np.ones(y.shape), np.zeros(lse.shape))["k"]) < 1e-5
    mapped = library.vmap(lambda q: mk.attention(**given | {"q": q}))(given["q"][None])
    assert relative_rms(mapped[0], y) < 1e-5


def test_mlx_s_own_kernel_serves_where_it_fits(gpu, monkeypatch):
    stock = mx.fast.scaled_dot_product_attention

    def fused(q, *arrays, force_fused, **options):
        if force_fused and q.shape[3] != 32:
            raise ValueError("no fused kernel")
        return stock(q, *arrays, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", fused)
    for options, variant in [
        ({}, "fused"),
        ({"causal": True}, "fused"),
        ({"causal": True, "Tq": 71}, "simdgroup"),
        ({"softcap": 5.0}, "simdgroup"),
        ({"D": 8}, "simdgroup"),
        ({"D": 260}, "ops"),
    ]:
        case = make(**options)
        assert mk.explain(mk.attention, **arrays.all_to("mlx", case)).variant == variant
        assert (
            relative_rms(mk.attention(**arrays.all_to("mlx", case)), oracle.attention(**case)[0])
            < 1e-5
        )
    check(Target("metal", "automatic", "mlx"), make(), gradients=True)


def test_lowers_for_cuda_without_the_cpu_kernel_or_tf32():
    case = arrays.all_to("jax", packed([0, 9, 600], [0, 5, 3000], causal=True))
    k, cache = case["k"][:, :9], mk.KVCache(1, 2, 32, format="int4", rope=mk.Rope())
    cache.append(k, k)
    appended = kv_quantize.Inputs(k, k, jax.numpy.ones((1, 9, 2, 16)))
    for function in [
        jax.value_and_grad(lambda k: mk.attention(**case | {"k": k}).sum()),
        lambda k: cache.attend(k[:, :1]),
        lambda k: dispatch.run(Call(kv_quantize.OP, appended._replace(k=k[:, :9]), cache._options)),
        lambda k: mk.merge_lora(k[0, :32, 0], k[0, :32, 0], k[0, :32, 1], 1.0),
    ]:
        module = jax.export.export(jax.jit(function), platforms=["cuda"])(case["k"]).mlir_module()
        assert "custom_call" not in module
        assert all(
            "HIGHEST" in line for line in module.splitlines() if "stablehlo.dot_general" in line
        )


def test_the_oracle_agrees_with_finite_differences():
    case, random = make(5, 4, causal=True, softcap=2.0), np.random.default_rng(1)
    y, lse, pull_back = oracle.attention(**case)
    dy, d_lse = random.standard_normal(y.shape), random.standard_normal(lse.shape)
    for name, gradient in pull_back(dy, d_lse).items():
        direction = random.standard_normal(gradient.shape)
        up, down = (
            oracle.attention(**case | {name: case[name] + h * direction}) for h in (1e-6, -1e-6)
        )
        rise = np.vdot(dy, up[0] - down[0]) + np.vdot(
            d_lse[..., 1:], up[1][..., 1:] - down[1][..., 1:]
        )
        assert np.vdot(gradient, direction) == pytest.approx(rise / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"k": np.zeros((2, 70, 3, 32), "f"), "v": np.zeros((2, 70, 3, 32), "f")},
            ValueError,
            "q has 4 heads, which is not a multiple of k's 3",
        ),
        ({"v": np.zeros((2, 69, 2, 32), "f")}, ValueError, "v has shape (2, 69, 2, 32)"),
        ({"q": np.zeros((2, 21, 4, 32), "i")}, TypeError, "q has dtype int32"),
        ({"window": 5}, TypeError, "window is 5; expected (left, right)"),
        ({"window": (-2, 0)}, ValueError, "a side of window is -2"),
        ({"softcap": 1e39}, ValueError, "softcap is 1e+39, which is too large for float32"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
        ({"num_splits": 129}, ValueError, "num_splits is 129; expected 0 to 128"),
        (
            {"cu_seqlens_q": np.int32([0, 21])},
            ValueError,
            "cu_seqlens_q and cu_seqlens_k go together",
        ),
        (packed([0, 9], [0, 4, 9]), ValueError, "cu_seqlens_q has 2 entries, and cu_seqlens_k 3"),
        (packed([0, 3, 9], [0, 10, 9]), ValueError, "cu_seqlens_k decreases"),
    ],
)
def test_mistakes(calls, change, error, message):
    with pytest.raises(error, match=re.escape(f"[attention] {message}")):
        mk.attention(**make() | change)
    assert not calls
