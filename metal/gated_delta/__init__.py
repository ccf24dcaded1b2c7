"""The gated delta rule's Metal kernels. `forward` and `backward` choose and launch them."""

import numpy as np

from mlxkernels._math.gated_delta import Inputs, Options


def plausible(noise: Inputs, options: Options) -> tuple[Inputs, Options]:
    """A well-conditioned call from normal noise, for the first-use check."""
    k = noise.k / np.linalg.norm(noise.k, axis=-1, keepdims=True)
    inputs = noise._replace(k=k, gamma=-0.1 * abs(noise.gamma), beta=np.tanh(abs(noise.beta)))
    return inputs, options._replace(log_decay=True, scale=0.5)
