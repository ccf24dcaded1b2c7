"""Calls the gated delta rule's C++."""

from collections.abc import Sequence

from mlxkernels import _arrays
from mlxkernels._arrays import Array, Kind, Spec
from mlxkernels._math.gated_delta import Inputs, Options, around_kernel
from mlxkernels.portable.cpu import native


def run(
    kind: Kind, inputs: Inputs, options: Options, cotangents: Sequence[Array], traced: bool
) -> tuple[Array, ...]:
    """The results, or with cotangents the gradients."""

    def call(inputs: Inputs, options: Options, specs: Sequence[Spec]) -> tuple[Array, ...]:
        _, _, *heads = inputs.sizes
        scalars = *heads, inputs.per_key, options.log_decay, options.qk_l2norm, options.scale
        return native.call("gated_delta", kind, inputs, cotangents, specs, scalars, traced)

    def gradients(inputs: Inputs, options: Options) -> tuple[Array, ...]:
        q, k, _, gamma, beta = (Spec(x.shape, "float32") for x in inputs[:5])
        return call(inputs, options, (q, k, inputs.results[0], gamma, beta, inputs.results[1]))

    if cotangents:
        return around_kernel(_arrays.namespace(kind), inputs, options, gradients)
    return call(inputs, options, inputs.results)
