"""NaN and infinity in attention: they reach the queries that see them, and no others."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.compat import flash
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Inputs, Options
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call
from tests.support import arrays
from tests.support.attention_cases import make, packed
from tests.support.cases import full
from tests.support.oracles import attention as oracle
from tests.support.targets import targets_of

TARGETS = targets_of("attention")
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
SEQUENCES = [0, 1, 12, 12, 30, 40], [0, 20, 31, 33, 60, 70]
EDGES = {
    "packed": lambda **options: packed(*SEQUENCES, causal=True, dtype="bfloat16", **options),
    "causal": lambda **options: make(causal=True, **options),
    "window": lambda **options: make(window=(5, 2), softcap=3.0, num_splits=2, **options),
    "mask": lambda **options: make(causal=True, mask=np.indices((2, 70)).sum(0) % 3 < 2, **options),
    "few-queries": lambda **options: make(2, 52, causal=True, dtype="float16", **options),
    "no-key": lambda **options: make(70, 21, causal=True, num_splits=3, **options),
}


def visible(case):
    (B, Tq, _, _), Tk = case["q"].shape, case["k"].shape[1]
    names = {"causal", "window", "cu_seqlens_q", "cu_seqlens_k"} & set(case)
    seen = oracle.seen(Tq, Tk, **{name: case[name] for name in names})
    return seen & case.get("mask", np.ones((B, Tk), bool))[:, None]


def exact(case, *cotangents):
    qkv = (case[name] for name in "qkv")
    return oracle.query_by_query(*qkv, visible(case), *cotangents, softcap=case.get("softcap"))


def cotangents_for(case):
    random, (B, Tq, H, _) = np.random.default_rng(1), case["q"].shape
    dy = random.standard_normal((B, Tq, H, case["v"].shape[3])).astype(case["q"].dtype)
    return dy, random.standard_normal((B, H, Tq), "f")


def check(target, case, dy, d_lse):
    (y, lse), gradients = target.gradients(mk.attention, (dy, d_lse), **case, return_lse=True)
    wanted = exact(case, dy, d_lse)
    oracle.assert_lse_alike(lse, wanted["lse"])
    for name, got in ({"y": y} | gradients).items():
        oracle.assert_finite_alike(got, wanted[name], TOLERANCES[y.dtype.name], name)


def test_the_oracle_agrees_with_the_one_for_finite_inputs():
    case = make(9, 6, causal=True, softcap=2.0)
    y, lse, pull_back = oracle.attention(**case)
    wanted = {"y": y, "lse": lse} | pull_back(*cotangents_for(case))
    for name, got in exact(case, *cotangents_for(case)).items():
        np.testing.assert_allclose(got, wanted[name], atol=1e-12)


QUICK = [
    ("packed", "v", np.nan),
    ("causal", "k", -np.inf),
    ("causal", "dy", np.nan),
    ("window", "q", np.inf),
    ("mask", "v", np.inf),
]
GRID = itertools.product(EDGES, ("q", "k", "v", "dy", "d_lse"), (np.nan, np.inf, -np.inf))


@pytest.mark.parametrize(("edge", "name", "value"), [x if x in QUICK else full(*x) for x in GRID])
def test_it_reaches_only_what_sees_it(target, edge, name, value):
    """One head has it in its last token, and another in an earlier one, each in one channel."""
    case = EDGES[edge]()
    dy, d_lse = cotangents_for(case)
    x = (case | {"dy": dy, "d_lse": d_lse.swapaxes(1, 2)[..., None]})[name]
    x[0, -1, 0, -1] = x[0, 2 * x.shape[1] // 5, -1, 0] = value
    check(target, case, dy, d_lse)


@pytest.mark.parametrize("splits", [None, full(3)])
def test_other_sequences_are_untouched_to_the_bit(target, splits):
    case = EDGES["packed"](num_splits=splits)
    dy, d_lse = cotangents_for(case)
    (before, _), wanted = target.gradients(mk.attention, (dy, d_lse), **case, return_lse=True)
    queries, keys = np.r_[12:30], np.r_[33:60]
    case["v"][:, keys] = dy[:, queries] = np.nan
    (after, _), got = target.gradients(mk.attention, (dy, d_lse), **case, return_lse=True)
    pairs = [(after, before, queries), (got["q"], wanted["q"], queries)]
    for x, healthy, tokens in pairs + [(got[name], wanted[name], keys) for name in "kv"]:
        x, healthy = x.astype(np.float32), healthy.astype(np.float32)
        healthy[:, tokens] = np.nan
        np.testing.assert_array_equal(x, healthy)


@pytest.mark.parametrize(
    "sizes",
    [
        {"Tq": 300, "Tk": 2100, "H": 2, "Hk": 1, "D": 8, "window": (1100, 0)},
        {"Tq": 9, "D": 7, "Dv": 45, "dtype": "float16"},
        {"Tq": 40, "H": 2, "Hk": 2, "D": 256, "dtype": "bfloat16"},
        {"Tq": 3, "H": 2, "Hk": 1, "D": 128},
    ],
    ids=["blocks", "odd", "wide", "narrow"],
)
@pytest.mark.full
def test_at_other_sizes(target, sizes):
    case = make(B=1, causal=True, **sizes)
    dy, d_lse = cotangents_for(case)
    case["v"][0, -1, 0, 1::3] = np.nan
    case["k"][0, -2, 0, 2] = -np.inf
    case["q"][..., 2] = abs(case["q"][..., 2])
    dy[0, 0, -1, 3] = np.inf
    check(target, case, dy, d_lse)


def with_broken_keys(case, keys, value):
    """These keys give every query the score `value`."""
    case["q"][..., 0] = 1
    case["k"][0, keys, :, 0] = value
    return case


@pytest.mark.parametrize("value", [-np.inf, full(np.inf), full(np.nan)])
@pytest.mark.parametrize("splits", [1, 2])
def test_a_query_whose_only_key_is_broken_gives_nan(target, value, splits):
    case = with_broken_keys(make(6, 4, causal=True, num_splits=splits), 0, value)
    y, lse = target.run(mk.attention, **case, return_lse=True)
    assert not y[:, :2].any()
    assert (lse[..., :2] == -np.inf).all()
    assert np.isnan(y[0, 2]).all()
    assert np.isnan(lse[0, :, 2]).all()
    check(target, case, *cotangents_for(case))


@pytest.mark.parametrize("broken", [100, full(150)])
def test_a_split_in_which_all_scores_are_minus_infinity(target, broken):
    case = with_broken_keys(make(1, 150, num_splits=3), np.r_[:broken], -np.inf)
    check(target, case, *cotangents_for(case))


def test_the_lowest_finite_score_is_not_broken(target):
    case = with_broken_keys(make(1, 1, scale=1.0), 0, -3.3e38)
    y, _ = target.run(mk.attention, **case, return_lse=True)
    np.testing.assert_allclose(y, case["v"].repeat(2, axis=2), rtol=1e-6)


def with_a_mask_of_single_keys():
    """Query 0 sees no key, query 1 only a broken one, and about half see a NaN value."""
    case, seen = with_broken_keys(make(), 3, -np.inf), np.random.default_rng(2).random((2, 21, 70))
    seen = seen < 0.5
    seen[:, :2] = False
    seen[:, 1, 3] = True
    case["v"][:, 40, 0, 5] = np.nan
    return case, seen


@pytest.mark.parametrize("backend", ["jax", "mlx"])
def test_a_mask_of_single_keys(backend):
    case, seen = with_a_mask_of_single_keys()
    dy, d_lse = cotangents_for(case)
    dy[1, 7, 2, 9] = np.nan

    def attend(q, k, v):
        return dispatch.run(Call(OP, Inputs(q, k, v, seen=mx.array(seen)), Options(None), backend))

    primals = [mx.array(case[name]) for name in "qkv"]
    (y, _), gradients = mx.vjp(attend, primals, [mx.array(dy), mx.array(d_lse).swapaxes(1, 2)])
    wanted = oracle.query_by_query(*case.values(), seen, dy, d_lse)
    for name, got in zip("yqkv", [y, *gradients], strict=True):
        oracle.assert_finite_alike(got, wanted[name], name=name)


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="only a CPU has this stand-in")
def test_the_patch_s_stand_in(patch):
    import mlx.nn  # noqa: F401  (the patch waits for this import)

    case, seen = with_a_mask_of_single_keys()
    heads_first = [mx.array(x).swapaxes(1, 2) for x in case.values()]
    y = mx.fast.scaled_dot_product_attention(
        *heads_first, scale=32**-0.5, mask=mx.array(seen[:, None])
    )
    oracle.assert_finite_alike(y.swapaxes(1, 2), oracle.query_by_query(*case.values(), seen)["y"])


@pytest.mark.parametrize("paged", [False, True])
def test_flash_attention_s_packed_sequences(paged):
    case = packed([0, 3, 9], [0, 8, 16], causal=True)
    case["v"][0, 8, 0, 1] = case["v"][0, 7, 1, 2] = np.nan
    q, k, v = (mx.array(case[name][0]) for name in "qkv")
    table = mx.arange(4).reshape(2, 2) if paged else None
    if paged:
        k, v = k.reshape(4, 4, 2, 32), v.reshape(4, 4, 2, 32)
    offsets = mx.array(case["cu_seqlens_q"]), mx.array(case["cu_seqlens_k"])
    y = flash.flash_attn_varlen_func(q, k, v, *offsets, 6, 8, causal=True, block_table=table)
    oracle.assert_finite_alike(y[None], exact(case)["y"])


def like_mlx_s_metal_kernels(q, k, v, *, scale, mask, force_fused):
    """What sdpa_vector.h and steel_attention.h do with hidden keys, and with scores of -inf."""
    G, lowest = q.shape[1] // k.shape[1], np.finfo(np.float32).min
    q, k, v = np.array(q), np.array(k).repeat(G, axis=1), np.array(v).repeat(G, axis=1)
    seen = oracle.seen(q.shape[2], k.shape[2], causal=mask == "causal")
    is_vector = q.shape[2] <= 8
    with np.errstate(all="ignore"):
        scores = np.where(seen, q @ k.swapaxes(2, 3) * scale, -np.inf if is_vector else lowest)
        weights = np.exp(scores - scores.max(axis=3, keepdims=True, initial=lowest))
        terms, total = weights[..., None] * v[:, :, None], weights.sum(axis=3, keepdims=True)
        if is_vector:
            terms, total = np.where(seen[..., None], terms, 0), np.where(total == 0, 1, total)
        return mx.array(terms.sum(axis=3) / total)


@pytest.mark.parametrize("Tq", [1, 4, 12])
@pytest.mark.parametrize("causal", [False, True])
def test_the_route_to_mlx_s_fused_attention(gpu, monkeypatch, Tq, causal):
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", like_mlx_s_metal_kernels)
    case = with_broken_keys(make(Tq, 14, B=4, causal=causal), np.r_[:14], -np.inf)
    case["k"][0, -1, 0, 0] = 1
    case["v"][1, -1, 0, 5], case["k"][1, -1, 1, 5] = np.inf, np.nan
    case["q"][2, 0, 1, 0], case["k"][2, ..., 0] = -np.inf, 1
    case["v"][3] = 0
    given = arrays.all_to("mlx", case)
    assert mk.explain(mk.attention, **given).variant == "fused"
    oracle.assert_finite_alike(mk.attention(**given), exact(case)["y"])
