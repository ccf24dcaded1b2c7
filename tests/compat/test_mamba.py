"""mamba-ssm's and causal-conv1d's signatures, against the oracle with their layouts written out."""

import jax
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels import compat
from tests.support import arrays
from tests.support.cases import CONV, SCAN, SSD, T
from tests.support.compat_checks import assert_close, every_kind, run
from tests.support.oracles import mamba as oracle

FRESH = {"initial_state": None, "mask": None}


def time_last(x):
    return x if x.ndim == 2 else np.moveaxis(x, 1, -1).copy()


def scan_arguments(case):
    names = {"u": "x", "delta": "dt", "B": "B", "C": "C", "z": "z"}
    others = {"A": case["A"], "D": case["D"], "delta_bias": case["dt_bias"], "delta_softplus": True}
    return {theirs: time_last(case[ours]) for theirs, ours in names.items()} | others


@every_kind
@pytest.mark.parametrize(("B", "C"), [("constant", "variable"), ("grouped", "constant")])
def test_selective_scan_fn(kind, B, C):
    case = SCAN.make(B=B, C=C) | FRESH
    y, state, _ = oracle.selective_scan(**case)
    arguments = scan_arguments(case)
    assert_close(run(compat.selective_scan_fn, kind, **arguments), [time_last(y)])
    both = run(compat.selective_scan_fn, kind, **arguments, return_last_state=True)
    assert_close(both, [time_last(y), state])


@pytest.mark.parametrize("kind", ["numpy", "mlx"])
def test_complex_parts_interleave_along_time(kind):
    case = SCAN.make(T=5, is_complex=True) | FRESH
    arguments = scan_arguments(case)
    arguments |= {name: arguments[name].view(np.float32) for name in "BC"}
    y, state, _ = oracle.selective_scan(**case)
    both = run(compat.selective_scan_fn, kind, **arguments, return_last_state=True)
    assert_close(both, [time_last(y), state])


@every_kind
@pytest.mark.parametrize("dim", [(12,), (6, 2)], ids=["no-heads", "heads"])
@pytest.mark.parametrize("indices", [None, [3, -1, 0]])
def test_selective_state_update(kind, dim, indices):
    case = SCAN.make(T=1, rows=3, B="variable", C="variable" if len(dim) == 1 else "grouped")
    pool = SCAN.make(rows=4 if indices else 3, seed=1)["initial_state"]
    rows = np.int32(indices or [0, 1, 2])
    y, state, _ = oracle.selective_scan(
        **case | {"initial_state": pool[rows], "mask": rows[:, None] >= 0}
    )
    after = pool.copy()
    after[rows[rows >= 0]] = state[rows >= 0]
    results = run(
        *(compat.selective_state_update, kind),
        state=pool.reshape(-1, *dim, 5),
        A=case["A"].reshape(*dim, 5),
        **{name: case[name].reshape(3, *dim) for name in ("x", "dt", "z")},
        **{name: case[name].reshape(dim) for name in ("D", "dt_bias")},
        **{name: case[name][:, 0] for name in "BC"},
        dt_softplus=True,
        state_batch_indices=indices and rows,
    )
    assert_close(results, [y.reshape(3, *dim), after.reshape(-1, *dim, 5)])


def ssd_arguments(case):
    rest = {name: x for name, x in case.items() if name not in FRESH}
    return rest | {"chunk_size": 256, "initial_states": case["initial_state"]}


@every_kind
def test_mamba_chunk_scan_combined(kind):
    case = SSD.make() | {"mask": None, "dt_limit": (0.05, 0.15)}
    function, expected = compat.mamba_chunk_scan_combined, oracle.ssd(**case)[:2]
    assert_close(run(function, kind, **ssd_arguments(case)), expected[:1])
    assert_close(run(function, kind, **ssd_arguments(case), return_final_states=True), expected)


@every_kind
def test_seq_idx_separates_sequences_in_each_row(kind):
    case, function = SSD.make() | {"mask": None}, compat.mamba_chunk_scan_combined
    labels = np.int32([np.arange(T) // 30, np.full(T, 2)])
    y, state, _ = oracle.ssd(**case | {"mask": labels == [[0], [2]]})
    for label in (1, 2):
        more, last, _ = oracle.ssd(**case | {"mask": labels == label, "initial_state": None})
        y[0], state[0] = y[0] + more[0], last[0]
    results = run(function, kind, **ssd_arguments(case), seq_idx=labels, return_final_states=True)
    assert_close(results, [y, state])


def test_varlen_states():
    case = SSD.packed([0, 3, 40]) | FRESH
    options = {"seq_idx": np.int32([np.arange(40) >= 3]), "return_varlen_states": True}
    results = compat.mamba_chunk_scan_combined(**ssd_arguments(case), **options)
    assert_close(results, oracle.ssd(**case)[:2])
    with pytest.raises(ValueError, match="mark different sequences"):
        compat.mamba_chunk_scan_combined(
            **ssd_arguments(case) | {"cu_seqlens": np.int32([0, 4, 40])}, **options
        )


def conv_arguments(case):
    return {
        "x": time_last(case["x"]),
        "weight": case["weight"],
        "bias": case["bias"],
        "activation": "swish",
    }


@every_kind
def test_causal_conv1d_fn(kind):
    case = CONV.make() | {"mask": None}
    options = {"initial_states": time_last(case["initial_state"]), "return_final_states": True}
    results = run(compat.causal_conv1d_fn, kind, **conv_arguments(case), **options)
    assert_close(results, map(time_last, oracle.causal_conv1d(**case)[:2]))

    labels = np.int32([np.arange(T) // 30 - 1, np.ones(T)])
    y = sum(oracle.causal_conv1d(**case | FRESH | {"mask": labels == n})[0] for n in (0, 1))
    assert_close(
        run(compat.causal_conv1d_fn, kind, **conv_arguments(case), seq_idx=labels), [time_last(y)]
    )


@every_kind
@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(("length", "S"), [(1, 3), (2, 6), (9, 4)])
def test_causal_conv1d_update(kind, ring, length, S):
    case, rows, seen = CONV.make(T=length, rows=3), np.int32([2, -1, 0]), np.int32([1, 5, 11])
    pool = time_last(CONV.make(T=S, rows=4, seed=1)["x"])
    after, y = pool.copy(), np.zeros((3, 37, length))
    for b, t in ((b, t) for b in (0, 2) for t in range(length)):
        held, at = after[rows[b]], (seen[b] + t) * ring
        past = held[:, (at + np.arange(-3, 0)) % S].T[None]
        y[b, :, t] = oracle.causal_conv1d(
            **case | {"x": case["x"][b, t][None, None], "initial_state": past, "mask": None}
        )[0]
        held[:, at % S] = case["x"][b, t]
        held[:] = held if ring else np.roll(held, -1, axis=1)
    arguments = conv_arguments(case) | {"conv_state": pool, "conv_state_indices": rows}
    if length == 1:
        arguments["x"], y = arguments["x"][..., 0], y[..., 0]
    results = run(
        compat.causal_conv1d_update, kind, **arguments, cache_seqlens=seen if ring else None
    )
    assert_close(results, [y, after])


def test_errors_speak_in_the_originals_terms(calls):
    scan, conv = scan_arguments(SCAN.make()), conv_arguments(CONV.make())
    labels, pool = np.zeros((2, T), np.int32), np.zeros((3, 37, 3), np.float32)
    with pytest.raises(ValueError, match=r"\[selective_scan_fn\] delta has shape .*dim=12, L=70"):
        compat.selective_scan_fn(**scan | {"delta": scan["delta"].swapaxes(1, 2)})
    with pytest.raises(ValueError, match="seq_idx excludes"):
        compat.causal_conv1d_fn(**conv, seq_idx=labels, return_final_states=True)
    with pytest.raises(mk.UnsupportedError, match="final_states_out"):
        compat.causal_conv1d_fn(**conv, final_states_out=pool)
    with pytest.raises(mk.UnsupportedError, match="A traced seq_idx"):
        jax.jit(lambda x: compat.causal_conv1d_fn(**arrays.all_to("jax", conv), seq_idx=x))(labels)
    with pytest.raises(ValueError, match="the state has 3 rows; expected 2"):
        compat.causal_conv1d_update(**conv, conv_state=pool)
    with pytest.raises(ValueError, match="holds 2 inputs; expected 3"):
        compat.causal_conv1d_update(**conv, conv_state=pool[:2, :, :2])
    for rows in ([0, 3], [1, 1]):
        with pytest.raises(ValueError, match="expected distinct rows below 3"):
            compat.causal_conv1d_update(**conv, conv_state=pool, conv_state_indices=np.int32(rows))
    assert not calls
