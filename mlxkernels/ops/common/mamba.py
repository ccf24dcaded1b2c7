"""What the selective scan and SSD share: their inputs, and the steps on either side of the scan."""

import math
from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, float32, spec_of
from mlxkernels.core.op import MASK, OFFSETS
from mlxkernels.ops.common.sequence import count_sequences, first_state, masked, silu


class Inputs(NamedTuple, Generic[ShapedT]):
    """Each of the two ops declares its own layouts."""

    x: ShapedT  # [B, T, D], or [B, T, H, P] in SSD
    dt: ShapedT
    A: ShapedT
    B: ShapedT  # [B, T, G, N], or constant: [D, N]
    C: ShapedT
    D: ShapedT | None = None
    z: ShapedT | None = None
    dt_bias: ShapedT | None = None
    state: ShapedT | None = None
    mask: Annotated[ShapedT | None, MASK] = None
    offsets: Annotated[ShapedT | None, OFFSETS] = None

    @property
    def sequences(self) -> int:
        return count_sequences(self.x, self.offsets)

    @property
    def results(self) -> tuple[Spec, Spec]:
        """The specs of y and of the last state."""
        return spec_of(self.x), float32(self.sequences, *self.x.shape[2:], self.B.shape[-1])

    @property
    def groups(self) -> tuple[int, ...]:
        """The number of groups of B and of C, with 0 for a constant one."""
        return tuple(0 if x.ndim == 2 else x.shape[2] for x in (self.B, self.C))


class Options(NamedTuple):
    dt_softplus: bool = False
    dt_min: float = -math.inf
    dt_max: float = math.inf
    # The last axis of A, B, C and the state then holds the real parts, and then the imaginary ones.
    is_complex: bool = False


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def start(xp: Namespace, inputs: Inputs[Array]) -> Array:
    """The first state, in float32."""
    return first_state(xp, inputs.state, inputs.results[1].shape)


def time_step(xp: Namespace, inputs: Inputs[Array], options: Options) -> Array:
    """dt after bias, softplus and limits. It is zero at a masked token, which then does nothing."""
    dt = masked(xp, inputs.dt, inputs.mask)
    if inputs.dt_bias is not None:
        dt = dt + inputs.dt_bias
    if options.dt_softplus:
        dt = xp.logaddexp(dt, 0.0)
    # Unlike `clip`, selecting passes on the whole gradient at a limit, in both libraries.
    if options.dt_min > -math.inf:
        dt = xp.where(dt < options.dt_min, options.dt_min, dt)
    if options.dt_max < math.inf:
        dt = xp.where(dt > options.dt_max, options.dt_max, dt)
    return masked(xp, dt, inputs.mask)


def drive(xp: Namespace, inputs: Inputs[Array], dt: Array) -> Array:
    """What each token feeds into the state, before B spreads it: dt * x."""
    return masked(xp, inputs.x, inputs.mask) * (dt if inputs.x.ndim == 3 else dt[..., None])


def output(xp: Namespace, inputs: Inputs[Array], y: Array) -> Array:
    """(y + D * x) * silu(z), in the dtype of x."""
    x, skip, mask = inputs.x, inputs.D, inputs.mask
    if skip is not None:
        y = y + masked(xp, x, mask) * (skip if skip.ndim == x.ndim - 2 else skip[:, None])
    if inputs.z is not None:
        y = y * silu(xp, masked(xp, inputs.z, mask))
    return masked(xp, y, mask).astype(x.dtype)


def sum_parts(parts: Array, like: Array) -> Array:
    """The gradient of B or C from a kernel's shares: [B, T, parts, N], or [any, D, N]."""
    if like.ndim == 2:
        return parts.sum(axis=0)
    return parts.reshape(*like.shape[:3], -1, like.shape[3]).sum(axis=3)


def condition(
    noise: Inputs[HostArray], options: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    """Short time steps and negative rates, so that the state neither vanishes nor grows."""
    raw = -5 + 3 * random.random(noise.dt.shape, np.float32)
    fastest = 16 if noise.A.ndim == 2 else 4  # a rate for each state, or one for a whole head
    return noise._replace(
        dt=raw if options.dt_softplus else np.exp(raw),
        A=-random.uniform(0.1, fastest, noise.A.shape),
        dt_bias=None if noise.dt_bias is None else 0.1 * np.abs(noise.dt_bias),
    )
