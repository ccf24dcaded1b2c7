"""flash-attention's signatures."""

import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels import compat
from tests.support.arrays import to_library
from tests.support.attention_cases import MASKS, make, packed
from tests.support.compat_checks import assert_close, every_kind, run
from tests.support.oracles import attention as oracle


@every_kind
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_dense_and_packed_kv(kind, mask):
    case = make(**mask, softcap=4.0, scale=0.3)
    window = tuple(-1 if side is None else side for side in mask.get("window", (-1, -1)))
    options = {
        "causal": "causal" in mask,
        "window_size": window,
        "softcap": 4.0,
        "softmax_scale": 0.3,
    }
    q, k, v, expected = *(case[name] for name in "qkv"), oracle.attention(**case)[:1]
    assert_close(run(compat.flash_attn_func, kind, q=q, k=k, v=v, **options), expected)
    assert_close(
        run(compat.flash_attn_kvpacked_func, kind, q=q, kv=np.stack([k, v], 2), **options), expected
    )


@every_kind
def test_varlen_contiguous_and_paged(kind):
    case = packed([0, 3, 12], [0, 8, 24], causal=True)
    expected = oracle.attention(**case)[0]
    case |= {name: case[name][0] for name in "qkv"} | {"max_seqlen_q": 9, "max_seqlen_k": 16}
    assert_close(run(compat.flash_attn_varlen_func, kind, **case), expected)
    case |= {name: case[name].reshape(3, 8, 2, 32)[[2, 0, 1]] for name in "kv"}
    table = np.int32([[1, -1], [2, 0]])
    assert_close(run(compat.flash_attn_varlen_func, kind, **case, block_table=table), expected)


@pytest.mark.parametrize("kind", ["numpy", "mlx", pytest.param("jax", marks=pytest.mark.full)])
def test_stacked_arrays_with_options_by_position(kind):
    case = packed([0, 3, 12], [0, 3, 12], Hk=4, causal=True, window=(4, 0), scale=0.3, softcap=4.0)
    options, offsets = (0.0, 0.3, True, (4, -1), 4.0), to_library(case["cu_seqlens_q"], kind)
    qkv = to_library(np.stack([case[name] for name in "qkv"], axis=2), kind)
    whole = oracle.attention(**case | {"cu_seqlens_q": None, "cu_seqlens_k": None})[0]
    assert_close([compat.flash_attn_qkvpacked_func(qkv, *options)], [whole])
    y = compat.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 9, *options)
    assert_close([y], oracle.attention(**case)[0])
    q, others = qkv[0, :, 0], np.int32([0, 5, 12])
    y = compat.flash_attn_varlen_kvpacked_func(
        q, qkv[0, :, 1:], offsets, to_library(others, kind), 9, 7, *options
    )
    assert_close([y], oracle.attention(**case | {"cu_seqlens_k": others})[0])
    with pytest.raises(ValueError, match=r"\[flash_attn_qkvpacked_func\] qkv has shape"):
        compat.flash_attn_qkvpacked_func(qkv[:, :, 1:])
    with pytest.raises(mk.UnsupportedError, match="dropout_p"):
        compat.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 9, 0.1)


def test_a_query_without_keys_has_a_log_sum_exp_of_plus_infinity():
    q, k, v = make(3, 2).values()
    _, lse = compat.flash_attn_with_kvcache(q, k, v, causal=True, return_softmax_lse=True)
    assert (lse[..., 0] == np.inf).all()
    oracle.assert_lse(lse[..., 1:], oracle.attention(q, k, v, causal=True)[1][..., 1:])


@every_kind
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (False, False)])
def test_with_kvcache(kind, paged, causal, interleaved):
    new, old, held, pads = make(3, 3), make(Tk=16, B=3), np.int32([13, 4]), np.int32([2, 0])
    angles = np.outer(range(16), np.geomspace(1, 0.01, 10))
    pairs = (slice(0, 20, 2), slice(1, 20, 2)) if interleaved else (slice(10), slice(10, 20))

    def turned(x, positions):
        z, x = (
            (x[..., pairs[0]] + 1j * x[..., pairs[1]]) * np.exp(1j * angles[positions])[:, None],
            x.copy(),
        )
        x[..., pairs[0]], x[..., pairs[1]] = z.real, z.imag
        return x

    k, v, results = old["k"].copy(), old["v"].copy(), []
    for b, (row, n, pad) in enumerate(zip([2, 0], held, pads, strict=True)):
        k[row, n : n + 3], v[row, n : n + 3] = turned(new["k"][b], n + np.arange(3)), new["v"][b]
        q = turned(new["q"][b], n + np.arange(3) * causal)
        results.append(
            oracle.attention(
                q[None], k[None, row, pad : n + 3], v[None, row, pad : n + 3], causal=causal
            )
        )
    shape = (6, 8, 2, 32) if paged else k.shape
    where = (
        {"block_table": np.int32([[4, 5], [0, 1]])}
        if paged
        else {"cache_batch_idx": np.int32([2, 0])}
    )
    given = {
        "k_cache": old["k"].reshape(shape),
        "v_cache": old["v"].reshape(shape),
        "cache_leftpad": pads,
    }
    given |= {"rotary_cos": np.float32(np.cos(angles)), "rotary_sin": np.float32(np.sin(angles))}
    options = {
        "causal": causal,
        "rotary_interleaved": interleaved,
        "return_softmax_lse": True,
        "num_splits": 2,
    }
    got = run(
        compat.flash_attn_with_kvcache, kind, **new, **given, **where, **options, cache_seqlens=held
    )
    expected = [np.concatenate([result[i] for result in results]) for i in (0, 1)]
    assert_close(got, [*expected, k.reshape(shape), v.reshape(shape)])
    np.testing.assert_array_equal(old["k"], make(Tk=16, B=3)["k"])


def test_what_is_refused():
    q, k, v = make().values()
    assert_close([compat.flash_attn_with_kvcache(q, k, v)], oracle.attention(q, k, v)[:1])
    for name, value in [
        ("dropout_p", 0.1),
        ("alibi_slopes", np.ones(4)),
        ("return_attn_probs", True),
    ]:
        with pytest.raises(mk.UnsupportedError, match=f"{name} is not supported"):
            compat.flash_attn_func(q, k, v, **{name: value})
    with pytest.raises(ValueError, match="do not fit in 70"):
        compat.flash_attn_with_kvcache(q, k, v, k[:, :2], v[:, :2], cache_seqlens=69)
    with pytest.raises(ValueError, match="outside its 2 entries"):
        compat.flash_attn_with_kvcache(q, k, v, cache_batch_idx=np.int32([0, 2]))
