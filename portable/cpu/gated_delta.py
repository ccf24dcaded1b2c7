"""The two ways into `gated_delta.cpp`: directly, and as an operation of an XLA program."""

import struct

import jax
import jax.numpy as jnp
import numpy as np

from mlxkernels import _settings
from mlxkernels._arrays import Array, Kind
from mlxkernels._math.gated_delta import Inputs, Options
from mlxkernels.portable.cpu import native


def direct(kind: Kind, inputs: Inputs, options: Options) -> tuple[Array, ...]:
    flags = inputs.per_key, options.log_decay, options.qk_l2norm
    scalars = struct.pack("10qd", *inputs.sizes, *flags, _settings.threads(), options.scale)
    return native.call("gated_delta", kind, inputs, inputs.results, scalars)


def traced(inputs: Inputs, options: Options) -> tuple[Array, ...]:
    call = jax.ffi.ffi_call(
        native.ffi_target("gated_delta"),
        [jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for spec in inputs.results],
        vmap_method="broadcast_all",
        # A decoding loop then updates its state in place. XLA copies one that is still needed.
        input_output_aliases={} if inputs.state is None else {Inputs._fields.index("state"): 1},
    )
    return tuple(
        call(
            *(jnp.zeros(0) if x is None else x for x in inputs),
            log_decay=options.log_decay,
            qk_l2norm=options.qk_l2norm,
            threads=np.int64(_settings.threads()),
            scale=np.float64(options.scale),
        )
    )
