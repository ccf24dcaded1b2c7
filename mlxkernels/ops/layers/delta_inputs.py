"""The arrays and options of a gated delta layer, as every back end gets them.

Some models project and convolve q, k and v together, and others keep them apart. Their caches then
hold one window or three, so these are two ops that share all their code.
"""

from typing import Annotated, Generic, NamedTuple, TypeAlias

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, ShapedT, Spec, dtype_name, float32
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import MASK, Input, Role
from mlxkernels.ops.layers.common import Convolution


class Joined(NamedTuple, Generic[ShapedT]):
    # q, k and v of all heads, one after another.
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T projected", ACTIVATIONS)]
    # The output's gate, before its activation.
    z: Annotated[ShapedT | None, Input(Role.TOKENS, "B T values", ACTIVATIONS)]
    b: Annotated[ShapedT, Input(Role.TOKENS, "B T betas")]  # beta, before its sigmoid
    # The decay's input: one for each value head, or Dk.
    a: Annotated[ShapedT | None, Input(Role.TOKENS, "B T decays")]
    weight: Annotated[ShapedT, Input(Role.PARAMETER, "C K one")]
    bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "C")]
    A_log: Annotated[ShapedT, Input(Role.PARAMETER)]  # one for each value head, in any shape
    dt_bias: Annotated[ShapedT, Input(Role.PARAMETER, "decays")]
    norm_weight: Annotated[ShapedT, Input(Role.PARAMETER, "Dv")]
    window: Annotated[ShapedT | None, Input(Role.STATE, "K-1 C")] = None
    state: Annotated[ShapedT | None, Input(Role.STATE, "Hv Dv Dk")] = None
    mask: Annotated[ShapedT | None, MASK] = None

    @property
    def projections(self) -> tuple[ShapedT, ...]:
        return (self.x,)

    @property
    def convolutions(self) -> tuple[Convolution[ShapedT], ...]:
        return (Convolution(self.weight, self.bias, self.window),)


class Apart(NamedTuple, Generic[ShapedT]):
    q: Annotated[ShapedT, Input(Role.TOKENS, "B T keys", ACTIVATIONS)]
    k: Annotated[ShapedT, Input(Role.TOKENS, "B T keys", ACTIVATIONS)]
    v: Annotated[ShapedT, Input(Role.TOKENS, "B T values", ACTIVATIONS)]
    z: Annotated[ShapedT, Input(Role.TOKENS, "B T values", ACTIVATIONS)]
    b: Annotated[ShapedT, Input(Role.TOKENS, "B T betas")]
    a: Annotated[ShapedT, Input(Role.TOKENS, "B T decays")]
    q_weight: Annotated[ShapedT, Input(Role.PARAMETER, "keys K one")]
    q_bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "keys")]
    k_weight: Annotated[ShapedT, Input(Role.PARAMETER, "keys K one")]
    k_bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "keys")]
    v_weight: Annotated[ShapedT, Input(Role.PARAMETER, "values K one")]
    v_bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "values")]
    A_log: Annotated[ShapedT, Input(Role.PARAMETER)]
    dt_bias: Annotated[ShapedT, Input(Role.PARAMETER, "decays")]
    norm_weight: Annotated[ShapedT, Input(Role.PARAMETER, "Dv")]
    q_window: Annotated[ShapedT | None, Input(Role.STATE, "K-1 keys")] = None
    k_window: Annotated[ShapedT | None, Input(Role.STATE, "K-1 keys")] = None
    v_window: Annotated[ShapedT | None, Input(Role.STATE, "K-1 values")] = None
    state: Annotated[ShapedT | None, Input(Role.STATE, "Hv Dv Dk")] = None
    mask: Annotated[ShapedT | None, MASK] = None

    @property
    def projections(self) -> tuple[ShapedT, ...]:
        return self.q, self.k, self.v

    @property
    def convolutions(self) -> tuple[Convolution[ShapedT], ...]:
        return (
            Convolution(self.q_weight, self.q_bias, self.q_window),
            Convolution(self.k_weight, self.k_bias, self.k_window),
            Convolution(self.v_weight, self.v_bias, self.v_window),
        )


Inputs: TypeAlias = Joined[ShapedT] | Apart[ShapedT]


class Options(NamedTuple):
    """The log decay is -exp(A_log) softplus(a + dt_bias), unless it has a lower bound."""

    key_heads: int
    eps: float  # of the output's norm
    silu_gate: bool = True  # or else the gate is a sigmoid
    beta_scale: float = 1.0
    # With it, the log decay is this bound times sigmoid(exp(A_log) (a + dt_bias)).
    lower_bound: float | None = None
    # As in Qwen3-Next, there is no z and no a. For each key head in turn x holds its q, k, v and z,
    # and b holds its b and a.
    interleaved: bool = False


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


class Sizes(NamedTuple):
    Hk: int
    Hv: int
    Dk: int
    Dv: int
    per_key: bool


def sizes_of(inputs: Inputs[ShapedT], options: Options) -> Sizes:
    Hk, Hv, Dv = options.key_heads, inputs.A_log.size, inputs.norm_weight.size
    channels = sum(conv.weight.shape[0] for conv in inputs.convolutions)
    return Sizes(Hk, Hv, (channels - Hv * Dv) // (2 * Hk), Dv, inputs.dt_bias.size > Hv)


def results(inputs: Inputs[ShapedT], options: Options) -> list[Spec]:
    """The specs of the output, of each window and of the state."""
    x, (_, Hv, Dk, Dv, _) = inputs.projections[0], sizes_of(inputs, options)
    windows = [conv.window_after(x) for conv in inputs.convolutions]
    return [Spec((*x.shape[:2], Hv * Dv), dtype_name(x)), *windows, float32(x.shape[0], Hv, Dv, Dk)]
