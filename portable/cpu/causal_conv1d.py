"""Calls the causal convolution's C++."""

from collections.abc import Sequence

from mlxkernels._arrays import Array, Kind, Spec
from mlxkernels._math.causal_conv1d import Inputs, Options, parameter_gradients
from mlxkernels.portable.cpu import native


def run(
    kind: Kind, inputs: Inputs, options: Options, cotangents: Sequence[Array], traced: bool
) -> tuple[Array, ...]:
    """The results, or with cotangents the gradients."""
    (C, K), (y, state) = inputs.weight.shape, inputs.results
    specs = (y, Spec((state.shape[0], K + 1, C), "float32"), state) if cotangents else (y, state)
    scalars = C, K, options.silu
    results = native.call("causal_conv1d", kind, inputs, cotangents, specs, scalars, traced)
    if not cotangents:
        return results
    dx, d_taps, d_state = results
    return dx, *parameter_gradients(inputs, d_taps), d_state
