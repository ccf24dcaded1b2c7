"""The causal convolution's Metal kernels. `forward` and `backward` launch them."""

from mlxkernels._math.causal_conv1d import Inputs, Options


def plausible(noise: Inputs, options: Options) -> tuple[Inputs, Options]:
    """Any input is well conditioned."""
    return noise, options
