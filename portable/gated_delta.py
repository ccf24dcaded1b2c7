"""What the "jax" back end needs of the gated delta rule, beyond its shared array form."""

from mlxkernels._arrays import Namespace
from mlxkernels._math.gated_delta import Inputs
from mlxkernels._math.sequence import pad_tokens


def extend(xp: Namespace, inputs: Inputs, length: int) -> Inputs:
    """The same call with masked tokens appended up to `length`."""
    B, T = inputs.q.shape[:2]
    if length == T:
        return inputs
    mask = xp.ones((B, T), xp.bool_) if inputs.mask is None else inputs.mask
    q, k, v, gamma, beta, mask = (pad_tokens(xp, x, length) for x in (*inputs[:5], mask))
    offsets = inputs.offsets
    if offsets is not None:
        offsets = xp.concatenate([offsets[:-1], xp.full(1, length, xp.int32)])
    return Inputs(q, k, v, gamma, beta, inputs.state, mask, offsets)
