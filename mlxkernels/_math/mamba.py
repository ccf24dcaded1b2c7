"""What the selective scan and SSD share: their inputs, and the steps on either side of the scan."""

import math
from typing import NamedTuple

from mlxkernels._arrays import Array, Namespace, Spec, dtype_name
from mlxkernels._math.inputs import sequences
from mlxkernels._math.sequence import masked, silu


class Inputs(NamedTuple):
    x: Array  # [B, T, D], or [B, T, H, P] in SSD
    dt: Array
    A: Array
    B: Array  # [B, T, G, N], or constant: [D, N]
    C: Array
    D: Array | None
    z: Array | None
    dt_bias: Array | None
    state: Array | None
    mask: Array | None
    offsets: Array | None

    @property
    def shared(self) -> tuple[str, ...]:
        return "A", "D", "dt_bias", *["B"] * (self.B.ndim == 2), *["C"] * (self.C.ndim == 2)

    @property
    def results(self) -> tuple[Spec, Spec]:
        state = sequences(self), *self.x.shape[2:], self.B.shape[-1]
        return Spec(self.x.shape, dtype_name(self.x)), Spec(state, "float32")

    @property
    def groups(self) -> tuple[int, ...]:
        """Of B and of C, with 0 for a constant one."""
        return tuple(0 if x.ndim == 2 else x.shape[2] for x in (self.B, self.C))


class Options(NamedTuple):
    dt_softplus: bool = False
    dt_min: float = -math.inf
    dt_max: float = math.inf
    # The last axis of A, B, C and the state then holds the real parts, and then the imaginary ones.
    is_complex: bool = False


def time_step(xp: Namespace, inputs: Inputs, options: Options) -> Array:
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


def drive(xp: Namespace, inputs: Inputs, dt: Array) -> Array:
    """dt * x."""
    return masked(xp, inputs.x, inputs.mask) * (dt if inputs.x.ndim == 3 else dt[..., None])


def output(xp: Namespace, inputs: Inputs, y: Array) -> Array:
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
