"""Random, well-conditioned calls of the recurrent ops, for timing and checking them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlxkernels import _arrays, _reference
from mlxkernels._arrays import Array
from mlxkernels.ops.causal_conv1d import causal_conv1d
from mlxkernels.ops.gated_delta import gated_delta_update
from mlxkernels.ops.selective_scan import selective_scan
from mlxkernels.ops.ssd import ssd

Arrays = dict[str, Array]


class Sample(NamedTuple):
    op: Callable[..., tuple[Array, ...]]
    options: Mapping[str, Any]
    tokens: Arrays  # [B, T, ...]
    parameters: Arrays
    state: Array
    like_y: str  # the input that has y's shape and dtype
    flops: int  # for one token of one row

    @property
    def arrays(self) -> Arrays:
        return self.tokens | self.parameters | {"initial_state": self.state}

    @property
    def cotangents(self) -> tuple[Array, Array]:
        """Inputs of the right shapes serve."""
        return self.tokens[self.like_y], self.state

    @property
    def reference(self) -> _reference.Reference:
        return getattr(_reference, self.op.__name__)

    def keywords(self, *arrays: Array) -> dict[str, Any]:
        """The op's arguments, given arrays in the order of `arrays`."""
        return dict(zip(self.arrays, arrays, strict=True)) | dict(self.options)


class _Draw:
    def __init__(self, rows: int, T: int, dtype: str) -> None:
        self.random, self.lead, self.dtype = np.random.default_rng(0), (rows, T), dtype

    def normal(self, *shape: int) -> Array:
        return self.random.standard_normal(shape, np.float32)

    def between(self, low: float, high: float, *shape: int) -> Array:
        return low + (high - low) * self.random.random(shape, np.float32)

    def tokens(self, *shape: int, unit: bool = False) -> Array:
        x = self.normal(*self.lead, *shape)
        return _arrays.cast(
            np, x / np.linalg.norm(x, axis=-1, keepdims=True) if unit else x, self.dtype
        )

    def mamba(self, heads: int, head: tuple[int, ...], projection: tuple[int, ...]) -> Arrays:
        dt = _arrays.cast(np, self.between(-5, -2, *self.lead, heads), self.dtype)
        B, C = self.tokens(*projection), self.tokens(*projection)
        return {"x": self.tokens(heads, *head), "dt": dt, "B": B, "C": C}


def gated_delta(
    rows: int, T: int, dtype: str, Hk: int, Hv: int, Dk: int, Dv: int, per_key: int = 0
) -> Sample:
    draw = _Draw(rows, T, dtype)
    tokens = {name: draw.tokens(Hk, Dk, unit=True) for name in "qk"} | {
        "v": draw.tokens(Hv, Dv),
        "gamma": draw.between(0.9, 1, rows, T, Hv, *[Dk] * bool(per_key)),
        "beta": draw.between(0, 1, rows, T, Hv),
    }
    state = draw.normal(rows, Hv, Dv, Dk)
    return Sample(gated_delta_update, {}, tokens, {}, state, "v", 6 * Hv * Dk * Dv)


def scan(rows: int, T: int, dtype: str, D: int, N: int) -> Sample:
    draw = _Draw(rows, T, dtype)
    parameters = {"A": draw.between(-16, -0.1, D, N), "D": draw.normal(D)}
    arrays = draw.mamba(D, (), (N,)), parameters, draw.normal(rows, D, N)
    # An exponential counts as a polynomial of degree five.
    return Sample(selective_scan, {"dt_softplus": True}, *arrays, "x", 16 * D * N)


def duality(rows: int, T: int, dtype: str, H: int, P: int, G: int, N: int) -> Sample:
    draw = _Draw(rows, T, dtype)
    parameters = {"A": draw.between(-4, -0.1, H), "D": draw.normal(H)}
    arrays = draw.mamba(H, (P,), (G, N)), parameters, draw.normal(rows, H, P, N)
    return Sample(ssd, {"dt_softplus": True}, *arrays, "x", 4 * H * P * N)


def convolution(rows: int, T: int, dtype: str, C: int, K: int) -> Sample:
    draw = _Draw(rows, T, dtype)
    weight, state = (_arrays.cast(np, draw.normal(*s), dtype) for s in ((C, K), (rows, K - 1, C)))
    arrays = {"x": draw.tokens(C)}, {"weight": weight}, state
    return Sample(causal_conv1d, {"activation": "silu"}, *arrays, "x", 2 * C * K)


# Each op's maker, and the sizes of a real layer: Qwen3.5-4B's, Mamba-130M's and Mamba-2-130M's.
MAKERS: dict[str, tuple[Callable[..., Sample], dict[str, int]]] = {
    "gated_delta_update": (gated_delta, {"Hk": 16, "Hv": 32, "Dk": 128, "Dv": 128, "per_key": 0}),
    "selective_scan": (scan, {"D": 1536, "N": 16}),
    "ssd": (duality, {"H": 24, "P": 64, "G": 1, "N": 128}),
    "causal_conv1d": (convolution, {"C": 8192, "K": 4}),
}
