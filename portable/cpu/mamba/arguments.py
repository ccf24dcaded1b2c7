"""The schemas that the selective scan's and SSD's C++ kernels share, and how a call fills them.

A task takes up to `slab` heads. The selective scan's channels count as heads of size one.
"""

import math
from collections.abc import Callable
from pathlib import Path

from mlxkernels.core.arrays import Array, Spec, float32
from mlxkernels.core.kernel import Run, no_reason
from mlxkernels.core.op import AnyOp, Results, Role
from mlxkernels.ops.common.mamba import Inputs, Options, Signature, sum_parts
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.native import (
    Native,
    batch_of,
    bind_call,
    bind_recurrence,
    recurrence_schemas,
)
from mlxkernels.portable.cpu.schema import Schema, integers, reals, tensors

_INPUTS = [
    *integers("H P N B_groups C_groups unit slab dt_softplus"),
    *reals("dt_min dt_max"),
    *tensors("x dt A B C D z dt_bias state"),
]
# The tensor in which the backward kernel leaves its shares of each input's gradient.
_SHARES = {"x": "dx", "dt": "d_dt", "A": "dA", "B": "dB", "C": "dC", "D": "dD", "z": "dz"}
_SHARES |= {"dt_bias": "d_bias", "state": "d_state"}


def kernels(
    op: AnyOp,
    folder: Path,
    forward_slab: Callable[[Signature], int],
    backward_slab: Callable[[Signature], int],
    supports: Callable[[Signature], str | None] = no_reason,
) -> list[Native[Inputs[Array], Inputs[Spec], Options]]:
    """The forward and the backward kernel in this folder."""
    forward, backward = recurrence_schemas(folder, _INPUTS, " ".join(_SHARES.values()))

    def bind(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
        if signature.direction == "backward":
            return _bind_backward(binding, backward, signature, backward_slab(signature))
        scalars = _scalars(signature, forward_slab(signature))
        return bind_recurrence(binding, forward, signature, scalars, _work(signature.specs))

    return [
        Native(op=op, schemas=[forward], bind=bind, supports=supports),
        Native(op=op, direction="backward", schemas=[backward], bind=bind, supports=supports),
    ]


def _unit(specs: Inputs[Spec]) -> int:
    """How many consecutive heads read the same B and the same C."""
    return specs.x.shape[2] // math.lcm(*(max(groups, 1) for groups in specs.groups))


def _scalars(signature: Signature, slab: int) -> dict[str, float]:
    specs, options = signature.specs, signature.options
    (_, _, H, *head), (B_groups, C_groups) = specs.x.shape, specs.groups
    return batch_of(signature) | {
        "H": H,
        "P": math.prod(head),
        "N": specs.B.shape[-1],
        "B_groups": B_groups,
        "C_groups": C_groups,
        "unit": _unit(specs),
        "slab": slab,
        "dt_softplus": options.dt_softplus,
        "dt_min": options.dt_min,
        "dt_max": options.dt_max,
    }


def _work(specs: Inputs[Spec]) -> int:
    return 8 * specs.x.size * specs.B.shape[-1]


def _bind_backward(
    binding: Binding, schema: Schema, signature: Signature, slab: int
) -> Run[Inputs[Array]]:
    op, specs = signature.op, signature.specs
    shares = _share_specs(specs, slab)
    kernel = bind_call(
        *(binding, schema, signature),
        scalars=_scalars(signature, slab),
        cotangents=["dy", "d_new_state"],
        results={_SHARES[name]: spec for name, spec in shares.items()},
        work=4 * _work(specs),
    )
    parameters, names = op.given(specs, Role.PARAMETER), op.differentiable(specs)

    def total(name: str, share: Array, like: Array) -> Array:
        if name in ("B", "C"):
            share = sum_parts(share, like)
        elif name in parameters:
            share = share.reshape(specs.sequences, *like.shape, -1).sum(axis=(0, -1))
        return share.astype(like.dtype)

    def run(inputs: Inputs[Array], cotangents: Results = ()) -> Results:
        found = dict(zip(shares, kernel(inputs, cotangents), strict=True))
        operands = [name for name in names if name != "state"]
        return *(total(n, found[n], getattr(inputs, n)) for n in operands), found["state"]

    return run


def _share_specs(specs: Inputs[Spec], slab: int) -> dict[str, Spec]:
    """What the backward kernel writes for each input. `MambaBackward` explains the shapes."""
    (rows, T, H, *head), N, unit = specs.x.shape, specs.B.shape[-1], _unit(specs)
    by_slab = float32(rows, T, H // unit * -(-unit // slab), N)
    dB, dC = (by_slab if groups else float32(specs.sequences, H, N) for groups in specs.groups)
    shares = {
        "x": specs.x,
        "dt": specs.dt,
        "A": float32(specs.sequences, *specs.A.shape),
        "B": dB,
        "C": dC,
        "D": float32(specs.sequences, H, *head),
        "dt_bias": float32(specs.sequences, H),
        "state": specs.results[1],
    }
    return shares if specs.z is None else shares | {"z": specs.z}
