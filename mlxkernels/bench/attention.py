"""Attention on a cache in each format, beside mlx-lm's quantized attention and dense peers."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mlxkernels import device
from mlxkernels.bench import limits
from mlxkernels.bench.harness import Case, Contender, Runner, Settings, Suite
from mlxkernels.bench.workload import read_all, torch_tensor
from mlxkernels.core.arrays import (
    Array,
    HostArray,
    Kind,
    cast,
    convert,
    kind_of,
    missing,
    namespace,
)
from mlxkernels.kv.cache import FORMATS, KVCache
from mlxkernels.ops.common.samples import relative_error
from mlxkernels.ops.kv_quantize import outliers

_CALLS = 16  # in a run of decoding or appending
_TOLERANCE = 6e-2  # fp8 cannot hold the inputs exactly
_FOUR_BIT_TOLERANCE = 0.25  # nor can mlx-lm, which does not mix them
_CHECKED = 8  # queries


class _Work:
    """Once mixed, keys and values lie on a 4-bit grid, so our integer formats hold them exactly."""

    def __init__(self, settings: Settings) -> None:
        self.sizes, self.dtype = settings.sizes, settings.dtype
        self.kind: Kind = "jax" if missing("mlx") else "mlx"
        B, Hk, D, keys = (self.sizes[name] for name in ("B", "Hk", "D", "keys"))
        KVCache(B, Hk, D, format="int4")
        limits.require_memory(40 * B * keys * Hk * D)
        codes = np.random.default_rng(0).integers(0, 16, (2, B, keys, Hk, D), np.int8)
        codes[..., ::16], codes[..., 1::16] = 0, 15
        rows = outliers.mix(np, (codes - 8) / np.float32(4), math.gcd(D, 64))
        self.k, self.v = np.asarray(cast(np, rows, self.dtype))

    def queries(self, T: int) -> HostArray:
        shape = self.sizes["B"], T, self.sizes["H"], self.sizes["D"]
        return cast(np, np.random.default_rng(1).standard_normal(shape, np.float32), self.dtype)

    def cache(self, format: str, keys: int | None = None) -> KVCache:
        cache = KVCache(*(self.sizes[name] for name in ("B", "Hk", "D")), format=format)
        cache.append(*(convert(x[:, :keys], self.kind) for x in (self.k, self.v)))
        return cache

    def error_of(self, q: HostArray, results: Sequence[HostArray]) -> float:
        """Of some queries of the last head, against float64."""
        rows = np.unique(np.linspace(0, q.shape[1] - 1, _CHECKED).astype(int))
        k, v, chosen = (x[-1, :, -1].astype(np.float64) for x in (self.k, self.v, q[:, rows]))
        seen = np.arange(len(k)) <= rows[:, None] + len(k) - q.shape[1]
        weights = np.exp(chosen @ k.T * k.shape[1] ** -0.5) * seen
        return relative_error(
            results[0][-1, rows, -1], weights @ v / weights.sum(axis=1, keepdims=True)
        )


def _repeated(step: Callable[[], Any], q: HostArray, read: Callable[[Any], Array]) -> Runner:
    def run() -> Array:
        for _ in range(_CALLS if q.shape[1] == 1 else 1):
            if kind_of(y := step()):
                device.synchronize(y)
        return y

    return Runner(run, lambda y: read_all([read(y)]))


def _ours(work: _Work, q: HostArray, format: str) -> Runner:
    cache, given = work.cache(format), convert(q, work.kind)
    return _repeated(lambda: cache.attend(given), q, lambda y: y)


def _mlx_lm(work: _Work, q: HostArray) -> Runner:
    attend = importlib.import_module("mlx_lm.models.base").quantized_scaled_dot_product_attention
    limits.skip_unless_it_fits("its score matrices", 12 * q[..., 0].size * work.sizes["keys"])
    mx, D = namespace("mlx"), q.shape[3]
    given, *rows = (mx.contiguous(convert(x, "mlx").swapaxes(1, 2)) for x in (q, work.k, work.v))
    k, v = (mx.quantize(x, min(D, 64), 4) for x in rows)
    mx.eval(given, k, v)
    mask = "causal" if q.shape[1] > 1 else None
    # It scales the array that it is given in place.
    return _repeated(
        lambda: attend(mx.array(given), k, v, D**-0.5, mask, min(D, 64), 4),
        q,
        lambda y: y.swapaxes(1, 2),
    )


def _pytorch(work: _Work, q: HostArray) -> Runner:
    torch, bias = map(importlib.import_module, ("torch", "torch.nn.attention.bias"))
    arrays = [torch_tensor(x, work.dtype).swapaxes(1, 2).contiguous() for x in (q, work.k, work.v)]
    mask = bias.causal_lower_right(q.shape[1], work.sizes["keys"]) if q.shape[1] > 1 else None
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True
    )
    return _repeated(lambda: attend(*arrays), q, lambda y: y.swapaxes(1, 2).float().numpy())


def _attending(work: _Work, T: int) -> Case:
    q, sizes = work.queries(T), work.sizes
    contenders = [
        Contender(f"ours, {name}", True, work.kind, partial(_ours, work, q, name), _TOLERANCE)
        for name in (FORMATS if T == 1 else ("bfloat16", "int4"))
    ]
    contenders += [
        Contender("mlx-lm, 4 bits", False, "mlx", partial(_mlx_lm, work, q), _FOUR_BIT_TOLERANCE),
        Contender("PyTorch, dense", False, None, partial(_pytorch, work, q), _TOLERANCE),
    ]
    flops = 4 * q.size * (sizes["keys"] - (T - 1) // 2)
    title, calls = ("decode", _CALLS) if T == 1 else (f"prefill, T={T}", 1)
    return Case(title, 0, calls, flops, q.nbytes, q.nbytes, partial(work.error_of, q), contenders)


def _appending(work: _Work) -> Case:
    def build(keys: int) -> Runner:
        cache = work.cache("int4", keys)
        k, v = (convert(x[:, :1], work.kind) for x in (work.k, work.v))

        def run() -> None:
            cache.trim(_CALLS)
            for _ in range(_CALLS):
                cache.append(k, v)
            device.synchronize()

        return Runner(run, lambda _: read_all([cache.dequantize()[0][:, -1]]))

    def error_of(results: Sequence[HostArray]) -> float:
        return relative_error(results[0], work.k[:, 0].astype(np.float64))

    contenders = [
        Contender(f"ours, int4, {keys} keys", True, work.kind, partial(build, keys), _TOLERANCE)
        for keys in (_CALLS, work.sizes["keys"])
    ]
    return Case("append a token", 0, _CALLS, 0, 0, 0, error_of, contenders)


def _cases(settings: Settings) -> list[Case]:
    sizes, lengths = settings.sizes, settings.tokens or [1, 2048]
    if sizes["H"] % sizes["Hk"] or max(*lengths, _CALLS) > sizes["keys"]:
        raise ValueError(
            f"attention needs H to be a multiple of Hk, and at least {max(*lengths, _CALLS)} keys."
        )
    work = _Work(settings)
    return [*(_attending(work, T) for T in lengths), _appending(work)]


def _facts(settings: Settings) -> dict[str, Any]:
    work = _Work(settings)
    sizes = {name: work.cache(name).nbytes for name in FORMATS}
    return {
        f"{name} bytes over bfloat16's": sizes[name] / sizes["bfloat16"] for name in list(sizes)[2:]
    }


SUITE = Suite({"B": 1, "H": 32, "Hk": 8, "D": 128, "keys": 8192}, _cases, _facts)
