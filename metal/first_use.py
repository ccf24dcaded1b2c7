"""The tiny call that checks a kernel before its first use on a GPU."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxkernels import _arrays
from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.inputs import operands, per_token

# Relative RMS error that passes: above bfloat16's rounding, and far below what a wrong lane layout
# gives.
_TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "nax": 1e-2}


class Trial(NamedTuple):
    call: Call
    expected: Sequence[Array]
    slack: float = 0.0  # the least tolerance
    read: Callable[[Sequence[Array]], Sequence[Array]] = list  # makes results comparable


def is_small(x: Array | None) -> bool:
    """MLX passes such an input in another address space, and compiles the kernel again."""
    return x is not None and x.size < 8


def specialisation(call: Call) -> Hashable:
    """Calls that agree on this share their template arguments and signature."""
    if not call.is_recurrent:
        return call.implementation("metal").specialisation(call)
    inputs = call.inputs
    arrays = tuple(
        (name, _arrays.dtype_name(x), x.shape if name in inputs.shared else x.shape[2:])
        for name, x in operands(inputs).items()
    )
    flags = tuple(option for option in call.options if isinstance(option, bool))
    return arrays, tuple(map(is_small, inputs)), flags


def fault(call: Call, variant: str, run: Callable[[Call, str], tuple[Array, ...]]) -> str | None:
    """What is wrong with the kernel that this call would compile, if anything."""
    name = f"{variant} backward" if call.cotangents else variant
    trial = _trial(call) if call.is_recurrent else call.implementation("metal").trial(call)
    try:
        results = trial.read(run(trial.call, variant))
        mx.eval(results)  # MLX compiles a kernel only now
    except (RuntimeError, ValueError) as error:
        return f"the {name} kernel does not build on this GPU ({str(error).strip()[:500]})"
    for got, want in zip(results, trial.expected, strict=True):
        limit = max(_TOLERANCE[_arrays.dtype_name(got)], _TOLERANCE.get(variant, 0.0), trial.slack)
        a, b = (_arrays.to_numpy(x).astype(np.float64) for x in (got, want))
        if not np.linalg.norm(a - b) <= limit * np.linalg.norm(b):
            return f"the {name} kernel disagrees with plain MLX on this GPU"
    return None


def _trial(call: Call) -> Trial:
    probe = _probe(call)
    floats = operands(probe.inputs) | {"state": probe.inputs.state}

    def plain(*values: Array) -> Array:
        inputs = probe.inputs._replace(**dict(zip(floats, values, strict=True)))
        return call.implementation("_math").stepwise(mx, inputs, probe.options)

    wide = [x.astype(mx.float32) for x in floats.values()]
    expected = plain(*wide)
    if call.cotangents:
        pairs = zip(expected, probe.inputs.results, strict=True)
        probe = probe._replace(cotangents=tuple(_arrays.cast(mx, x, s.dtype) for x, s in pairs))
        expected = mx.vjp(plain, wide, [x.astype(mx.float32) for x in probe.cotangents])[1]
    return Trial(probe, expected)


def _probe(call: Call) -> Call:
    """Of the same specialisation, and where that allows, with a mask and a ragged tail."""
    like, random = call.inputs, np.random.default_rng(0)
    is_short = any(map(is_small, [*per_token(like).values(), like.mask]))
    tokens = like[0].shape[:2] if is_short else (1, 19)
    state = like.results[1]._replace(shape=(tokens[0], *like.results[1].shape[1:]))
    specs = {
        name: _arrays.Spec(
            x.shape if name in like.shared else (*tokens, *x.shape[2:]), _arrays.dtype_name(x)
        )
        for name, x in operands(like).items()
    } | {"state": state}
    noise = like._replace(**{n: random.standard_normal(s.shape, "f") for n, s in specs.items()})
    values, options = call.implementation("metal").plausible(noise, call.options)
    arrays = {n: _arrays.cast(mx, mx.array(getattr(values, n)), s.dtype) for n, s in specs.items()}
    mask = mx.array(np.arange(math.prod(tokens)).reshape(tokens) != 5)
    inputs = like._replace(
        **arrays,
        mask=None if is_short and like.mask is None else mask,
        offsets=mx.array([0, tokens[1]]) if is_small(like.offsets) else None,
    )
    return call._replace(inputs=inputs, options=options)
