"""The two ways into the gated delta rule's C++: directly, and as part of an XLA program."""

import struct
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mlxkernels import _arrays, _settings
from mlxkernels._arrays import Array, Kind, Spec
from mlxkernels._math.gated_delta import Inputs, Options, around_kernel
from mlxkernels.portable.cpu import native


def run(
    kind: Kind, inputs: Inputs, options: Options, cotangents: Sequence[Array], traced: bool
) -> tuple[Array, ...]:
    """The results, or with cotangents the gradients."""
    if not cotangents:
        return _call(kind, inputs, options, (), inputs.results, traced)

    def kernel(inputs: Inputs) -> tuple[Array, ...]:
        q, k, _, gamma, beta = (Spec(x.shape, "float32") for x in inputs[:5])
        specs = q, k, inputs.results[0], gamma, beta, inputs.results[1]
        return _call(kind, inputs, options._replace(qk_l2norm=False), cotangents, specs, traced)

    return around_kernel(_arrays.namespace(kind), inputs, options, kernel)


def _call(
    kind: Kind,
    inputs: Inputs,
    options: Options,
    cotangents: Sequence[Array],
    specs: Sequence[Spec],
    traced: bool,
) -> tuple[Array, ...]:
    name = "gated_delta_backward" if cotangents else "gated_delta"
    operands, threads = (*inputs, *cotangents), _settings.threads()
    if not traced:
        N = 1 if inputs.offsets is None else inputs.sequences
        flags = inputs.per_key, options.log_decay, options.qk_l2norm
        scalars = struct.pack("11qd", *inputs.sizes, N, *flags, threads, options.scale)
        return native.call(name, kind, operands, specs, scalars)

    # A decoding loop then updates its state in place. XLA copies one that is still needed.
    in_place = inputs.state is not None and not cotangents
    call = jax.ffi.ffi_call(
        native.ffi_target(name),
        [jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for spec in specs],
        vmap_method="broadcast_all",
        input_output_aliases={Inputs._fields.index("state"): 1} if in_place else {},
    )
    return tuple(
        call(
            *(jnp.zeros(0) if x is None else x for x in operands),
            backward=bool(cotangents),
            log_decay=options.log_decay,
            qk_l2norm=options.qk_l2norm,
            threads=np.int64(threads),
            scale=np.float64(options.scale),
        )
    )
