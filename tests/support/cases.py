"""Inputs and oracles for every recurrent op. Decay is slow, so that the carried state matters.

Most tests keep the default shapes and options, since XLA and the simulator compile for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import mlxkernels as mk
from tests.support import delta_cases
from tests.support.arrays import DTYPES
from tests.support.oracles import gated_delta as delta_oracle
from tests.support.oracles import mamba as oracle

T = 70  # spans several chunks, segments and blocks of every back end but the GPU's


class _Draw:
    def __init__(self, seed, dtype):
        self.random, self.dtype = np.random.default_rng(seed), DTYPES[dtype]

    def weights(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def activations(self, *shape):
        return self.weights(*shape).astype(self.dtype)

    def mask(self, *shape):
        return self.random.random(shape) < 0.8

    def mamba(self, rows, T, heads, head, rates, extras):
        """All but B, C and the state. `extras` names the options that are on."""
        dt = self.random.uniform(0.01, 0.2, (rows, T, heads))
        case = {
            "x": self.activations(rows, T, heads, *head),
            "dt": (np.log(np.expm1(dt)) if "dt_softplus" in extras else dt).astype(self.dtype),
            "A": -self.random.uniform(0.05, 1.0, rates).astype(np.float32),
            "mask": self.mask(rows, T),
        }
        options = {
            "D": self.weights(heads),
            "z": self.activations(rows, T, heads, *head),
            "dt_bias": 0.1 * abs(self.weights(heads)),
            "dt_softplus": True,
        }
        return case | {name: options[name] for name in extras}


EXTRAS = ("D", "z", "dt_bias", "dt_softplus")


def scan_case(
    T=T,
    rows=2,
    dtype="float32",
    seed=0,
    D=12,
    N=5,
    B="variable",
    C="grouped",
    extras=EXTRAS,
    is_complex=False,
):
    draw = _Draw(seed, dtype)
    case = draw.mamba(rows, T, D, (), (D, N), extras) | {"initial_state": draw.weights(rows, D, N)}
    for name, form, G in (("B", B, 2), ("C", C, 3)):
        shape = {"constant": (D, N), "variable": (rows, T, N), "grouped": (rows, T, G, N)}[form]
        case[name] = draw.weights(*shape) if form == "constant" else draw.activations(*shape)
    for name in ("A", "B", "C", "initial_state") * is_complex:
        case[name] = case[name].astype(np.float32) + 1j * draw.weights(*case[name].shape)
    return case


def ssd_case(T=T, rows=2, dtype="float32", seed=0, H=4, P=8, G=2, N=16, extras=EXTRAS):
    draw = _Draw(seed, dtype)
    projections = {name: draw.activations(rows, T, G, N) for name in "BC"}
    state = {"initial_state": draw.weights(rows, H, P, N)}
    return draw.mamba(rows, T, H, (P,), H, extras) | projections | state


def conv_case(T=T, rows=2, dtype="float32", seed=0, C=37, K=4, extras=True):
    draw = _Draw(seed, dtype)
    case = {"x": draw.activations(rows, T, C), "weight": draw.activations(C, K)}
    case |= {"initial_state": draw.activations(rows, K - 1, C), "mask": draw.mask(rows, T)}
    return case | ({"bias": draw.weights(C), "activation": "silu"} if extras else {})


def delta_case(T=T, rows=2, dtype="float32", seed=0, extras=True, **sizes):
    case = delta_cases.make(T=T, B=rows, dtype=dtype, seed=seed, masked=True, **sizes)
    return case | ({"scale": 0.5, "qk_l2norm": True} if extras else {})


def delta_with_pull_back(**case):
    def pull_back(*weights):
        return delta_oracle.gated_delta_gradients(weights, **case)

    return *delta_oracle.gated_delta(**case), pull_back


class Op(NamedTuple):
    function: Callable
    oracle: Callable
    make: Callable
    values: str = "x"  # the input that y is shaped like, and linear in
    decay: str = "A"  # an input through which a gradient has to pass along the whole sequence

    def __str__(self):
        return self.function.__name__

    def packed(self, offsets, **options):
        states = self.make(T=1, rows=len(offsets) - 1, seed=1, **options)["initial_state"]
        case = self.make(T=offsets[-1], rows=1, **options)
        return case | {"initial_state": states, "cu_seqlens": np.int32(offsets)}

    def check(self, target, case, hard=False):
        """Runs the case, compares it with the oracle, and returns the results."""
        results = target.run(self.function, **case)
        self.assert_results(target, case, results, self.oracle(**case)[:2], hard)
        return results

    def assert_results(self, target, case, results, expected, hard=False):
        state_dtype = np.complex64 if np.iscomplexobj(expected[1]) else np.float32
        state_dtype = case[self.values].dtype if self is CONV else state_dtype
        assert [x.dtype for x in results] == [case[self.values].dtype, state_dtype]
        target.assert_close(results, expected, hard)

    def cotangents(self, case):
        like = self.oracle(**case)[1]
        draw = _Draw(9, "float32")
        d_state = draw.weights(*like.shape).astype(
            case[self.values].dtype if self is CONV else np.float32
        )
        if np.iscomplexobj(like):
            d_state = d_state + 1j * draw.weights(*like.shape)
        return draw.weights(*case[self.values].shape).astype(case[self.values].dtype), d_state

    def check_gradients(self, target, case, weights=None, hard=False):
        """Compares both results and every gradient with the oracle's, and returns the gradients."""
        weights = weights or self.cotangents(case)
        results, got = target.gradients(self.function, weights, **case)
        *expected, pull_back = self.oracle(**case)
        self.assert_results(target, case, results, expected, hard)
        expected = pull_back(*weights)
        assert set(got) == {name for name in expected if case.get(name) is not None}
        for name, gradient in got.items():
            assert gradient.dtype == case[name].dtype
            target.assert_gradient(gradient, expected[name], name)
        return got


DELTA = Op(mk.gated_delta_update, delta_with_pull_back, delta_case, "v", "gamma")
SCAN = Op(mk.selective_scan, oracle.selective_scan, scan_case)
SSD = Op(mk.ssd, oracle.ssd, ssd_case)
CONV = Op(mk.causal_conv1d, oracle.causal_conv1d, conv_case, decay="weight")
RECURRENT = [DELTA, SCAN, SSD, CONV]

every_op = pytest.mark.parametrize("op", RECURRENT, ids=str)
both_scans = pytest.mark.parametrize("op", [SCAN, SSD], ids=str)


def per_token(case):
    """The names of the floats that are [B, T, ...]."""
    names = ["x", "dt", "B", "C", "z", "q", "k", "v", "gamma", "beta"]
    return [name for name in names if name in case and case[name].ndim > 2]


def tokens(case, index, **changes):
    names = [*per_token(case), "mask"]
    return case | {name: case[name][:, index] for name in names if case[name] is not None} | changes


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)
