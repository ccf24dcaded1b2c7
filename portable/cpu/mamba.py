"""Calls the selective scan's or SSD's C++. mamba.h has the arguments."""

import math
from collections.abc import Sequence

from mlxkernels._arrays import Array, Kind, Spec, spec_of
from mlxkernels._math.inputs import operands, sequences
from mlxkernels._math.mamba import Inputs, Options, sum_parts
from mlxkernels.portable.cpu import native

_NOTHING = Spec((0,), "float32")


def run(
    module: str,
    slab: int,
    kind: Kind,
    inputs: Inputs,
    options: Options,
    cotangents: Sequence[Array],
    traced: bool,
) -> tuple[Array, ...]:
    """The results, or with cotangents the gradients. A task takes up to `slab` heads."""
    rows, T, H, *head = inputs.x.shape
    N, unit = inputs.B.shape[-1], H // math.lcm(*(max(G, 1) for G in inputs.groups))
    scalars = H, math.prod(head), N, *inputs.groups, unit, slab, *options[:3]
    if not cotangents:
        return native.call(module, kind, inputs, (), inputs.results, scalars, traced)

    def by_sequence(*shape: int) -> Spec:
        return Spec((sequences(inputs), *shape), "float32")

    by_slab = Spec((rows, T, H // unit * -(-unit // slab), N), "float32")
    specs = {
        "x": inputs.results[0],
        "dt": spec_of(inputs.dt),
        "A": by_sequence(*inputs.A.shape),
        **{
            n: by_slab if G else by_sequence(H, N) for n, G in zip("BC", inputs.groups, strict=True)
        },
        "D": by_sequence(H, *head),
        "z": spec_of(inputs.z),
        "dt_bias": by_sequence(H),
        "state": inputs.results[1],
    }
    wanted = [spec or _NOTHING for spec in specs.values()]
    results = native.call(module, kind, inputs, cotangents, wanted, scalars, traced)
    shares = dict(zip(specs, results, strict=True))

    def total(name: str, like: Array) -> Array:
        share = shares[name]
        if name in ("B", "C"):
            share = sum_parts(share, like)
        elif name in inputs.shared:
            share = share.reshape(-1, *like.shape, share[0].size // like.size).sum(axis=(0, -1))
        return share.astype(like.dtype)

    return *(total(name, x) for name, x in operands(inputs).items()), shares["state"]
