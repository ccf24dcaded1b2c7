"""The causal convolution: its declaration, array form, reference and examples."""

from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, spec_of
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.engine import Engine
from mlxkernels.core.op import MASK, OFFSETS, Examples, Input, InputChecker, Op, Role
from mlxkernels.ops.common.blocks import Blockwise
from mlxkernels.ops.common.sequence import count_sequences, first_state, masked, silu

_MAX_TAPS = 64  # every back end unrolls them


class Inputs(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T C", ACTIVATIONS)]
    weight: Annotated[ShapedT, Input(Role.PARAMETER, "C K")]
    bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "C")] = None
    # It has the dtype of x.
    state: Annotated[ShapedT | None, Input(Role.STATE, "K-1 C", argument="initial_state")] = None
    mask: Annotated[ShapedT | None, MASK] = None
    offsets: Annotated[ShapedT | None, OFFSETS] = None

    @property
    def sequences(self) -> int:
        return count_sequences(self.x, self.offsets)

    @property
    def results(self) -> tuple[Spec, Spec]:
        """The specs of y and of the last state."""
        (C, K), y = self.weight.shape, spec_of(self.x)
        return y, Spec((self.sequences, K - 1, C), y.dtype)


class Options(NamedTuple):
    silu: bool


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x", "weight")
    checker.not_empty("weight", specs.weight, 0, "one channel and one tap")
    if (K := checker.sizes["K"]) > _MAX_TAPS:
        raise checker.value_error(f"weight has {K} taps; expected at most {_MAX_TAPS}.")
    checker.sizes["K-1"] = K - 1


def parameter_gradients(inputs: Inputs[Array], parts: Array) -> list[Array]:
    """Sums a kernel's shares, [any, K + 1, C], into the gradients of the weight and any bias."""
    total, bias = parts.sum(axis=0), inputs.bias
    d_weight = total[:-1].T.astype(inputs.weight.dtype)
    return [d_weight] if bias is None else [d_weight, total[-1].astype(bias.dtype)]


def stepwise(xp: Namespace, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    y, state = _convolve(xp, inputs, options)
    return y, state.astype(y.dtype)


def sizes(engine: Engine, inputs: Inputs[Array]) -> tuple[int, int]:
    return 1 if inputs.offsets is None else 32, engine.block


def block(engine: Engine, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    return _convolve(engine.xp, inputs, options)


def _convolve(xp: Namespace, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    """A masked token is not a zero: the others close up, and are put back afterwards."""
    mask, T, K = inputs.mask, inputs.x.shape[1], inputs.weight.shape[1]
    x = masked(xp, inputs.x, mask)
    if mask is not None:
        order = xp.argsort(xp.arange(T) + xp.where(mask, 0, T), axis=1)
        x = xp.take_along_axis(x, order[..., None], axis=1)
    window = xp.concatenate([first_state(xp, inputs.state, inputs.results[1].shape), x], axis=1)
    y = window[:, :T] * inputs.weight[:, 0]
    for k in range(1, K):
        y = y + window[:, k : k + T] * inputs.weight[:, k]
    if mask is not None:
        y = masked(xp, xp.take_along_axis(y, xp.argsort(order, axis=1)[..., None], axis=1), mask)
    if inputs.bias is not None:
        y = y + inputs.bias
    y = masked(xp, silu(xp, y) if options.silu else y, mask).astype(inputs.x.dtype)
    if mask is None or K == 1:
        return y, window[:, T:] * 1  # a slice alone would keep the window alive
    last = mask.sum(axis=1, keepdims=True) + xp.arange(K - 1)
    return y, xp.take_along_axis(window, last[..., None], axis=1)


def describe(B: int, T: int, dtype: str, C: int, K: int) -> tuple[Inputs[Spec], Options]:
    x, weight, state = (Spec(shape, dtype) for shape in ((B, T, C), (C, K), (B, K - 1, C)))
    return Inputs(x, weight, state=state), Options(silu=True)


def reference(inputs: Inputs[HostArray], options: Options) -> tuple[HostArray, HostArray]:
    T, window = inputs.x.shape[1], np.concatenate([np.array(inputs.state), inputs.x], axis=1)
    y = np.zeros(inputs.x.shape)
    for k, tap in enumerate(inputs.weight.T):
        y += window[:, k : k + T] * tap
    return y / (1 + np.exp(-y)), window[:, T:]


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="causal_conv1d",
    record=Inputs,
    check=check,
    results=lambda specs, options: specs.results,
    result_layouts=("B T C", "B K-1 C"),
    array_form=Blockwise(block, sizes),
    definition=stepwise,
    examples=Examples(
        describe=describe,
        reference=reference,
        real_sizes={"C": 8192, "K": 4},  # Qwen3.5-4B
        small_sizes=[{"C": 40, "K": 4}],
        keywords={"activation": "silu"},
        flops=lambda specs: 2 * specs.weight.size,
    ),
)
