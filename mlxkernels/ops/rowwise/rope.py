"""Rotary position embedding, with the layout and the options of `mx.fast.rope`."""

from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, spec_of
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Results, Role

# The first token's position, for all rows or for each.
OFFSET = Input(Role.CONSTANT, "|B|one", ["int32"])
# The tokens in which each pair turns by one radian.
PERIODS = Input(Role.CONSTANT, "pairs", ACTIVATIONS)


class Inputs(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, Input(Role.TOKENS, "B H T D", ACTIVATIONS)]
    offset: Annotated[ShapedT, OFFSET]
    periods: Annotated[ShapedT | None, PERIODS] = None


class Options(NamedTuple):
    dims: int  # the channels that turn
    traditional: bool  # a pair is two neighbours, and not a channel from each half
    base: float | None  # without `periods`, pair i has base ** (2 i / dims)
    scale: float = 1.0  # of the positions


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x")
    check_rotation(checker, specs.periods, options)


def check_rotation(checker: InputChecker, periods: Spec | None, options: Options) -> None:
    """For heads whose size the checker knows as D."""
    checker.count("dims", options.dims, 2, checker.sizes["D"])
    checker.multiple("dims is {}", options.dims, "{}", 2)
    if (options.base is None) == (periods is None):
        raise checker.value_error("expected either a base or periods.")
    if options.base is not None and not options.base > 0:
        raise checker.value_error(f"base is {options.base}; expected a positive number.")
    checker.sizes |= {"pairs": options.dims // 2, "one": 1}


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> Results:
    (x, offset, periods), dims = inputs, options.dims
    if options.base is not None:
        periods = xp.array((options.base ** (np.arange(0, dims, 2) / dims)).astype(np.float32))
    positions = offset.reshape(-1, 1, 1, 1) + xp.arange(x.shape[2])[:, None]
    angles = positions.astype(xp.float32) * options.scale / periods
    cos, sin = xp.cos(angles), xp.sin(angles)
    axis = -1 if options.traditional else -2
    pairs = x[..., :dims].reshape(*x.shape[:3], *((-1, 2) if options.traditional else (2, -1)))
    a, b = (half.squeeze(axis) for half in xp.split(pairs, 2, axis=axis))
    turned = xp.stack([a * cos - b * sin, a * sin + b * cos], axis=axis).astype(x.dtype)
    return (xp.concatenate([turned.reshape(*x.shape[:3], dims), x[..., dims:]], axis=3),)


def describe(B: int, T: int, dtype: str, H: int, D: int, dims: int) -> tuple[Inputs[Spec], Options]:
    return Inputs(Spec((B, H, T, D), dtype), Spec((B,), "int32")), Options(dims, False, 1e4)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    x, half = inputs.x, options.dims // 2
    positions = inputs.offset[:, None, None, None] + np.arange(x.shape[2])[:, None]
    turns = np.exp(1j * positions / np.array(options.base) ** (np.arange(half) / half))
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turns
    return [np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=3)]


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="rope",
    record=Inputs,
    check=check,
    token_axis=2,
    results=lambda specs, options: [spec_of(specs.x)],
    definition=definition,
    falls_back=True,
    examples=Examples(
        describe=describe,
        condition=lambda noise, options, random: noise._replace(offset=noise.offset % 16),
        reference=reference,
        real_sizes={"H": 8, "D": 256, "dims": 64},  # Qwen3.5-0.8B
        small_sizes=[{"H": 2, "D": 40, "dims": 36}],
    ),
)
