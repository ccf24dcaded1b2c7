"""What lets a quantized cache survive keys that are far larger in a few channels than in the rest.

A row's centre is taken off all its keys, which moves every score of a query by the same amount.
Then each group of channels is mixed, which spreads what is left and keeps all dot products.
"""

import numpy as np

from mlxkernels.core.arrays import Array, Namespace

# Sizes over a key's lower quartile. For normal noise they are 2.5 and 40 standard deviations.
_SHARED_OUTLIER, _LONE_OUTLIER = 8.0, 128.0


def centre_of(xp: Namespace, first: Array, second: Array, has_second: Array) -> Array:
    """The outliers that a row's first two keys share, and zero in the other channels.

    A first key can be unlike all that follow, so alone it counts only with huge outliers. No later
    key has a say, so that what is stored does not depend on the tokens to come. Nor has a key
    that is not finite, which would cost the queries that do not see it their accuracy.
    """
    is_first_finite, is_second_finite = (
        xp.isfinite(key).all(axis=-1, keepdims=True) for key in (first, second)
    )
    second = xp.where(has_second & is_second_finite, second, first)
    first = xp.where(is_first_finite, first, second)
    has_second = has_second & is_first_finite & is_second_finite
    size = xp.minimum(xp.abs(first), xp.abs(second))
    quartile = xp.sort(xp.abs(second), axis=-1)[..., second.shape[-1] // 4, None]
    least = quartile * xp.where(has_second, _SHARED_OUTLIER, _LONE_OUTLIER)
    is_outlier = (size > least) & xp.isfinite(first + second) & ((first > 0) == (second > 0))
    return xp.where(is_outlier, xp.sign(first) * size, 0.0).astype(xp.float32)


def mix(xp: Namespace, x: Array, group: int) -> Array:
    """Multiplies each group of channels by S H S / sqrt(group), which is its own inverse.

    H is Hadamard's matrix. S holds the signs of the Rudin-Shapiro sequence, without which H would
    turn a constant group into one large channel. It takes sums, since a GPU's matrix product may
    drop bits.
    """
    places, shape = np.arange(group), x.shape
    signs = xp.array(np.where(np.bitwise_count(places & (places >> 1)) % 2, -1, 1).astype("f"))
    x, distance = x.reshape(-1, group) * signs, 1
    while distance < group:
        pairs = x.reshape(-1, 2, distance)
        x = xp.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
        distance *= 2
    return (x.reshape(-1, group) * (signs * group**-0.5)).reshape(shape)
