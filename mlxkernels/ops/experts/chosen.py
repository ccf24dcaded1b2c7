"""The weighted sum of each token's chosen experts and of a shared one, on quantized weights.

An expert is `down(activation(gate(x), up(x)))`. Every weight is taken as mlx-lm stores it. A token
with an index that names no expert gives NaN.
"""

import math
from typing import Annotated, Any, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, cast, dtype_name
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Results, Role
from mlxkernels.ops.common.sequence import sigmoid, silu
from mlxkernels.ops.linear import declaration as linear
from mlxkernels.ops.linear.weights import Layout, checked_layout, dequantized

# The second has no gate. The third is gpt-oss's, with the limit and the slope of the options.
SWIGLU, RELU2, CLAMPED = FUNCTIONS = "swiglu", "relu2", "clamped_swiglu"
FAST_CODES = ("affine", 4), ("affine", 8), ("mxfp4", 4)  # the modes and bits that have kernels
PROJECTIONS = "gate", "up", "down"
_PARTS = "codes", "scales", "biases", "bias"  # of a projection

_CODES = Input(Role.PARAMETER, None, ["uint32"])
_SCALES = Input(Role.PARAMETER, None, (*ACTIVATIONS, "uint8"))
_FLOATS = Input(Role.PARAMETER, None, ACTIVATIONS)


class Inputs(NamedTuple, Generic[ShapedT]):
    """An expert has the hidden width I, and the shared one S."""

    x: Annotated[ShapedT, Input(Role.TOKENS, "B T D", ACTIVATIONS)]
    indices: Annotated[ShapedT, Input(Role.TOKENS, "B T K", ("int32", "uint32"))]
    weights: Annotated[ShapedT, Input(Role.TOKENS, "B T K", ACTIVATIONS)]
    gate_codes: Annotated[ShapedT | None, _CODES]
    gate_scales: Annotated[ShapedT | None, _SCALES]
    gate_biases: Annotated[ShapedT | None, _FLOATS]
    gate_bias: Annotated[ShapedT | None, _FLOATS]
    up_codes: Annotated[ShapedT, _CODES]
    up_scales: Annotated[ShapedT, _SCALES]
    up_biases: Annotated[ShapedT | None, _FLOATS]
    up_bias: Annotated[ShapedT | None, _FLOATS]
    down_codes: Annotated[ShapedT, _CODES]
    down_scales: Annotated[ShapedT, _SCALES]
    down_biases: Annotated[ShapedT | None, _FLOATS]
    down_bias: Annotated[ShapedT | None, _FLOATS]
    shared_gate_codes: Annotated[ShapedT | None, _CODES] = None
    shared_gate_scales: Annotated[ShapedT | None, _SCALES] = None
    shared_gate_biases: Annotated[ShapedT | None, _FLOATS] = None
    shared_up_codes: Annotated[ShapedT | None, _CODES] = None
    shared_up_scales: Annotated[ShapedT | None, _SCALES] = None
    shared_up_biases: Annotated[ShapedT | None, _FLOATS] = None
    shared_down_codes: Annotated[ShapedT | None, _CODES] = None
    shared_down_scales: Annotated[ShapedT | None, _SCALES] = None
    shared_down_biases: Annotated[ShapedT | None, _FLOATS] = None
    # The shared expert's weight is the sigmoid of this, or else one.
    shared_logit: Annotated[ShapedT | None, Input(Role.TOKENS, None, ACTIVATIONS)] = None


class Options(NamedTuple):
    layout: Layout  # of every weight
    function: str = SWIGLU
    limit: float = 0.0
    slope: float = 0.0
    eight_bits: bool = False  # as in `linear`


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


class Sizes(NamedTuple):
    experts: int
    top_k: int
    width: int  # D
    hidden: int  # I
    shared: int  # S, or zero


def sizes_of(specs: Inputs[Spec]) -> Sizes:
    E, hidden, _ = specs.up_codes.shape
    shared = 0 if specs.shared_up_codes is None else specs.shared_up_codes.shape[0]
    return Sizes(E, specs.indices.shape[2], specs.x.shape[2], hidden, shared)


def specs_for(x: Spec, sizes: Sizes, options: Options, has_bias: bool) -> Inputs[Spec]:
    """The inputs of a call with these sizes, all in the dtype of x."""
    (mode, bits, group), by_choice = options.layout, (*x.shape[:2], sizes.top_k)
    found: dict[str, Any] = dict.fromkeys(Inputs._fields)
    found |= {"x": x, "indices": Spec(by_choice, "uint32"), "weights": Spec(by_choice, x.dtype)}
    kinds = [("", (sizes.experts,), sizes.hidden), ("shared_", (), sizes.shared)]
    for prefix, lead, hidden in kinds if sizes.shared else kinds[:1]:
        for name in PROJECTIONS[1:] if options.function == RELU2 else PROJECTIONS:
            rows, columns = (sizes.width, hidden) if name == "down" else (hidden, sizes.width)
            groups = Spec((*lead, rows, columns // group), x.dtype if mode == "affine" else "uint8")
            found[f"{prefix}{name}_codes"] = Spec((*lead, rows, columns * bits // 32), "uint32")
            found[f"{prefix}{name}_scales"] = groups
            found[f"{prefix}{name}_biases"] = groups if mode == "affine" else None
            if has_bias and lead:
                found[f"{name}_bias"] = Spec((*lead, rows), x.dtype)
    if sizes.shared:
        found["shared_logit"] = Spec((*x.shape[:2], 1), x.dtype)
    return Inputs(**found)


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x", "indices", "weights")
    layout, sizes = checked_layout(checker, *options.layout), checker.sizes
    if options.function not in FUNCTIONS:
        expected = " or ".join(FUNCTIONS)
        raise checker.value_error(f"function is {options.function!r}; expected {expected}.")
    for name, axes in (("indices", "B T K"), ("up_codes", "E I words"), ("shared_up_codes", "S _")):
        if (spec := getattr(specs, name)) is not None:
            checker.shape(name, spec, sizes, axes)
            checker.not_empty(name, spec, 2 if name == "indices" else 0, "one along each axis")
    for axis in "DIS":
        has = f"the width {axis} is {{}}"
        checker.multiple(has, sizes.get(axis, 0), "group_size={}", layout.group)
    wanted = specs_for(specs.x, sizes_of(specs), options, specs.up_bias is not None)
    for name, spec, like in zip(Inputs._fields, specs, wanted, strict=True):
        if spec is None and name == "shared_logit":
            continue
        found, expected = (f"shape {x.shape}" if x else "no array" for x in (spec, like))
        if found != expected:
            raise checker.value_error(f"{name} has {found}; expected {expected}.")
        if spec and like and name.endswith("scales"):
            checker.dtype(name, spec, ["uint8"] if like.dtype == "uint8" else ACTIVATIONS)


def _product(
    xp: Namespace, inputs: Inputs[Array], layout: Layout, name: str, x: Array, indices: Any
) -> Any:
    """`x` is [B, T, K or 1, columns]. Only the weights of the chosen experts are unpacked."""
    parts: list[Any] = [getattr(inputs, f"{name}_{part}", None) for part in _PARTS]
    if indices is not None:
        parts = [part if part is None else xp.take(part, indices, axis=0) for part in parts]
    codes, scales, biases, bias = parts
    y = (dequantized(xp, codes, scales, biases, layout) * x[..., None, :]).sum(axis=-1)
    return y if bias is None else y + bias


def _experts(
    xp: Namespace, inputs: Inputs[Array], options: Options, prefix: str, indices: Array | None
) -> Any:
    def product(name: str, x: Array) -> Any:
        return _product(xp, inputs, options.layout, prefix + name, x, indices)

    x, limit = inputs.x.astype(xp.float32)[:, :, None], options.limit
    up = product("up", x)
    if options.function == RELU2:
        return product("down", xp.square(xp.maximum(up, 0.0)))
    gate = product("gate", x)
    if options.function == SWIGLU:
        return product("down", silu(xp, gate) * up)
    gate, up = xp.minimum(gate, limit), xp.clip(up, -limit, limit)
    return product("down", gate * sigmoid(xp, options.slope * gate) * (up + 1))


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> Results:
    indices = inputs.indices.astype(xp.uint32)
    exists = indices < len(inputs.up_codes)
    weights = xp.where(exists, inputs.weights.astype(xp.float32), math.nan)
    each = _experts(xp, inputs, options, "", xp.where(exists, indices, 0))
    y = (each * weights[..., None]).sum(axis=2)
    if inputs.shared_up_codes is not None:
        shared, logit = _experts(xp, inputs, options, "shared_", None)[:, :, 0], inputs.shared_logit
        y = y + (shared if logit is None else shared * sigmoid(xp, logit.astype(xp.float32)))
    return (cast(xp, y, dtype_name(inputs.x)),)


def describe(
    B: int, T: int, dtype: str, E: int, top_k: int, D: int, hidden: int, bits: int
) -> tuple[Inputs[Spec], Options]:
    options, sizes = Options(Layout("affine", bits, 64)), Sizes(E, top_k, D, hidden, hidden)
    return specs_for(Spec((B, T, D), dtype), sizes, options, has_bias=False), options


def condition(
    noise: Inputs[HostArray], options: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    """The weights are centred on zero, and small enough for float16."""
    changes: dict[str, Any] = {"indices": noise.indices % len(noise.up_codes)}
    for name, scales in noise._asdict().items():
        if scales is None or not name.endswith("scales"):
            continue
        if options.layout.mode == "affine":
            biases = -0.1 - 0.05 * abs(scales)
            changes[name.replace("scales", "biases")] = biases
            changes[name] = -2 * biases / (2**options.layout.bits - 1)
        else:
            changes[name] = 121 + scales % 3  # the exponents of 1/64 to 1/16
    return noise._replace(**changes)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    """Every expert reads every token."""

    def expert(prefix: str, index: Any) -> HostArray:
        def product(name: str, x: HostArray) -> HostArray:
            parts = (getattr(inputs, f"{prefix}{name}_{part}")[index] for part in _PARTS[:3])
            return linear.reference(linear.Inputs(x, *parts), linear.Options(options.layout))[0]

        gate = product("gate", inputs.x)
        return product("down", gate / (1 + np.exp(-gate)) * product("up", inputs.x))

    y = expert("shared_", ...) / (1 + np.exp(-np.array(inputs.shared_logit)))
    for index in range(len(inputs.up_codes)):
        weight = (inputs.weights * (inputs.indices == index)).sum(axis=2, keepdims=True)
        y = y + weight * expert("", index)
    return [y]


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="experts",
    record=Inputs,
    check=check,
    results=lambda specs, options: [specs.x],
    definition=definition,
    no_gradient=lambda specs, options: "The experts' op serves inference, and has no gradient.",
    falls_back=True,
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        # Qwen3.5-35B-A3B, with 8 of its 256 experts.
        real_sizes={"E": 8, "top_k": 8, "D": 2048, "hidden": 512, "bits": 4},
        small_sizes=[{"E": 3, "top_k": 2, "D": 64, "hidden": 64, "bits": 4}],
    ),
)
