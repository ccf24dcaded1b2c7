"""MLX's own kernels in Metal's races. Here MLX computes the same functions in plain ops."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import base
from mlx_lm.models.cache import QuantizedKVCache

import mlxkernels as mk
from mlxkernels.mlx_ops import cache_attention, gated_delta
from mlxkernels.runtime import autotune, timing
from tests.support import arrays
from tests.support.cases import full
from tests.support.delta_cases import OP, cotangents, in_logs, make
from tests.support.kv_cases import noise
from tests.support.oracle import relative_rms
from tests.support.oracles import attention as attention_oracle
from tests.support.oracles import gated_delta as oracle

pytestmark = pytest.mark.skipif(mx.metal.is_available(), reason="it stands in for a Mac's MLX")


@pytest.fixture
def mlx_wins(gpu, monkeypatch):
    """Wherever MLX's row is a candidate. Its delta rule spreads a NaN as a chunk of 8 does."""
    stock = mx.fast.gated_delta_update

    def in_chunks(q, k, v, *rest):
        y, state = stock(q, k, v, *rest)
        spread = (0 * y[:, -8:]).sum(axis=1, keepdims=True) if y.shape[1] > 8 else 0
        return [y + spread, state]

    def winner(kernels, signature, is_right):
        return next((x for x in kernels if x.variant == "mlx" and is_right(x)), None)

    monkeypatch.setattr(mx.fast, "gated_delta_update", in_chunks)
    monkeypatch.setattr(gated_delta, "has_kernel", lambda specs, direction: True)
    monkeypatch.setattr(autotune, "winner", winner)


def is_a_candidate(case, direction="forward"):
    call = mk.ops.explain.call_of(OP, **arrays.all_to("mlx", case))._replace(direction=direction)
    signature, _ = mk.runtime.validation.validate(call)
    return gated_delta.KERNELS[0].supports(signature) is None


def test_a_loop_of_plain_ops_is_no_candidate():
    assert not is_a_candidate(make(T=3))


@pytest.mark.parametrize(
    "case",
    [make(T=9), make(T=3, masked=True), make(T=3, per_key=True)],
    ids=["float32 in chunks", "mask", "per key"],
)
def test_mlx_gets_no_call_that_it_may_get_wrong(mlx_wins, case):
    assert not is_a_candidate(case)


@pytest.mark.parametrize(
    ("T", "dtype", "tolerance"), [(8, "float32", 1e-5), (20, "bfloat16", 1e-2)]
)
def test_mlx_s_delta_rule(mlx_wins, calls, T, dtype, tolerance):
    case = in_logs(make(T=T, B=2, dtype=dtype)) | {"scale": 0.3, "qk_l2norm": True}
    case["gamma"][0, 5] = -np.inf
    results = OP(**arrays.all_to("mlx", case))
    assert calls[-1].variant == "mlx"
    for got, wanted in zip(results, oracle.gated_delta(**case), strict=True):
        assert relative_rms(arrays.to_numpy(got), wanted) < tolerance


def test_a_nan_reaches_no_earlier_token(mlx_wins, calls):
    case = make(T=20, B=4, Hk=2, Hv=4, dtype="bfloat16")
    case["v"][0, 17, 1, 3] = case["k"][1, 18, 1, 0] = np.nan
    case["gamma"][2, 15, 0] = case["beta"][3, 19, 3] = np.nan
    results = OP(**arrays.all_to("mlx", case))
    assert calls[-1].variant == "mlx"
    for got, wanted in zip(results, oracle.gated_delta(**case), strict=True):
        attention_oracle.assert_finite_alike(arrays.to_numpy(got), wanted, 1e-2)


def test_mlx_s_backward_pass_is_for_log_decays_on_nax(mlx_wins, gpu, calls):
    linear = make(T=12, dtype="bfloat16")
    case, weights = in_logs(linear), cotangents(linear)
    given, names = arrays.all_to("mlx", case), ["q", "k", "v", "gamma", "beta", "initial_state"]
    _, gradients = mx.vjp(
        lambda *values: OP(**given | dict(zip(names, values, strict=True))),
        [given[name] for name in names],
        [arrays.to_library(x, "mlx") for x in weights],
    )
    assert (calls[-1].direction, calls[-1].variant) == ("backward", "mlx")
    wanted = oracle.gated_delta_gradients(weights, **case)
    for name, got in zip(names, gradients, strict=True):
        assert relative_rms(arrays.to_numpy(got), wanted[name]) < 2e-2
    assert not is_a_candidate(linear, "backward")
    gpu.has_nax = False
    assert not is_a_candidate(case, "backward")


@pytest.fixture
def fused(gpu, monkeypatch):
    """The shapes of the keys that MLX's attention was given. Twelve queries count as many."""
    stock, shapes = mx.fast.scaled_dot_product_attention, []

    def attend(q, k, v, *, force_fused, **options):
        assert force_fused or q.shape[2] <= 8  # or MLX might hold a matrix of scores
        shapes.append(k.shape)
        return stock(q, k, v, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(cache_attention, "_LEAST_QUERIES", 12)
    return shapes


def filled_cache(format, k, v, lengths=None, **options):
    """It is filled in plain MLX ops, and then leaves the choice of a back end open."""
    cache = mk.KVCache(len(k), *k.shape[2:], format=format, page_size=16, backend="mlx", **options)
    cache.append(mx.array(k), mx.array(v), lengths=lengths)
    cache._backend = None
    return cache


@pytest.mark.parametrize(
    ("format", "causal"),
    [("int4", True), ("bfloat16", False), ("fp8", True), full("int8", False)],
)
def test_a_ragged_prefill_on_pages(fused, calls, monkeypatch, format, causal):
    """One row is empty, and one has more queries than keys. A block fits two of the longest."""
    monkeypatch.setattr(cache_attention, "_BLOCK_BYTES", 2 * (37 + 2 * 14) * 2 * 32 * 4)
    k, v, q = noise(4, 37, 3, 32), noise(4, 37, 3, 32, seed=1), noise(4, 14, 6, 32, seed=2)
    v[0, 30, 1] = k[0, 33, 2] = np.nan
    held, asking = [37, 0, 5, 20], [14, 0, 9, 3]
    cache = filled_cache(format, k, v, held)
    y = cache.attend(mx.array(q), lengths=asking, causal=causal)
    assert [call.variant for call in calls if call.op == "attention"] == ["mlx"]
    assert [shape[1:3] for shape in fused[-4:]] == [(2, 37), (1, 37), (3, 5), (3, 20)]
    visible = np.zeros((4, 14, 37), bool)
    for b, (n, keys) in enumerate(zip(asking, held, strict=True)):
        visible[b, :n, :keys] = attention_oracle.seen(n, keys, causal)
    stored = map(np.array, cache.dequantize())
    attention_oracle.assert_finite_alike(
        y, attention_oracle.query_by_query(q, *stored, visible)["y"]
    )


def test_a_prefill_on_mlx_lm_s_quantized_cache(fused, calls):
    k, v, q = noise(2, 30, 2, 64), noise(2, 30, 2, 64, seed=1), noise(2, 12, 4, 64, seed=2)
    cache = QuantizedKVCache(bits=4)
    stores = cache.update_and_fetch(*(mx.array(x).swapaxes(1, 2) for x in (k, v)))
    with mk.patch():
        queries = mx.array(q).swapaxes(1, 2)
        y = base.scaled_dot_product_attention(queries, *stores, cache, 0.2, "causal")
    assert calls[-1].variant == "mlx"
    k, v = (np.array(mx.dequantize(*store, bits=4).swapaxes(1, 2)) for store in stores)
    wanted, *_ = attention_oracle.attention(q, k, v, scale=0.2, causal=True)
    assert relative_rms(y.swapaxes(1, 2), wanted) < 1e-5


@pytest.mark.all_kernels
@pytest.mark.parametrize("options", [{"return_lse": True}, {"window": (3, 0)}, {"softcap": 2.0}])
def test_our_kernel_keeps_the_options_that_mlx_lacks(fused, calls, options):
    cache = filled_cache("float16", noise(1, 20, 1, 32), noise(1, 20, 1, 32))
    cache.attend(mx.array(noise(1, 12, 2, 32)), **options)
    assert calls[-1].variant == "simdgroup"


@pytest.mark.all_kernels
@pytest.mark.parametrize(("seconds", "variant"), [(1e-4, "simdgroup"), (1e-2, "mlx")])
def test_a_prefill_is_raced_on_keys_that_it_sees(mac, fused, calls, monkeypatch, seconds, variant):
    mac.seconds, attend, raced = {"": seconds}, mx.fast.scaled_dot_product_attention, []

    def attend_slowly(*arrays, **options):
        mac.clock += 1e-3
        return attend(*arrays, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attend_slowly)
    monkeypatch.setattr(mk.ops.attention.declaration, "_RACED_KEYS", 32)
    blanks = timing.Blanks.of
    monkeypatch.setattr(timing.Blanks, "of", lambda call: raced.append(call.specs) or blanks(call))
    cache = filled_cache("float16", noise(1, 70, 1, 32), noise(1, 70, 1, 32))
    cache.attend(mx.array(noise(1, 12, 2, 32)))
    assert calls[-1].variant == variant
    assert [(x.ranges, x.table.shape, x.k.shape[0]) for x in raced] == [(None, (1, 2), 2)]


def test_one_block_is_decoded_at_a_time(fused, monkeypatch):
    """Here a block's attention is its queries, so that only the decoded heads take memory."""

    def attend(q, k, v, **options):
        return mx.depends([q], [k, v])[0]

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(cache_attention, "_BLOCK_BYTES", 0)
    heads, keys, head_bytes = 16, 1024, 2 * 1024 * 64 * 4
    store = mx.quantize(mx.zeros((1, heads, keys, 64)), bits=4)
    mx.eval(store, q := mx.zeros((1, heads, 12, 64)))
    with mk.patch():
        y = base.quantized_scaled_dot_product_attention(q, store, store, 1.0, "causal", 64, 4)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(y)
    assert head_bytes < mx.get_peak_memory() - before < 4 * head_bytes
