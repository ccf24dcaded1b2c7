"""The sequential Metal kernels, which serve both the selective scan and SSD."""

from mlxkernels._math.mamba import Inputs, Options


def plausible(noise: Inputs, options: Options) -> tuple[Inputs, Options]:
    """A well-conditioned call from normal noise, for the first-use check."""
    bias = None if noise.dt_bias is None else 0.1 * abs(noise.dt_bias)
    inputs = noise._replace(dt=0.1 * abs(noise.dt), A=-0.3 * abs(noise.A), dt_bias=bias)
    return inputs, Options(options.dt_softplus)
