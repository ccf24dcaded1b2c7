"""Gradients that weigh every target alike, and the check that their updates leave numbers."""

import importlib
from collections.abc import Mapping
from typing import Any, TypeAlias

from mlxkernels.core.arrays import Array, namespace

Tree: TypeAlias = Any  # of arrays, in the shape of a model's parameters

# The gradient of the mean loss over some targets, and their number. `mx.compile` takes it as it is.
MeanGradient: TypeAlias = tuple[Tree, Array]


class Diverged(FloatingPointError):
    """Training has reached a NaN or an infinity, and has stopped before saving it."""

    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}, so training stops. What was saved earlier is unchanged. "
            "Try a lower learning rate, or a model in bfloat16 in place of float16."
        )


def joined(earlier: MeanGradient | None, gradient: Tree, count: Array) -> MeanGradient:
    """Adds a batch. The result is a mean and not a sum, which float16 might not hold."""
    mx, tree_map = namespace("mlx"), importlib.import_module("mlx.utils").tree_map
    count = mx.array(count).astype(mx.float32)
    gradient = tree_map(lambda x: mx.where(count > 0, x, 0), gradient)  # or it may be 0 / 0
    if earlier is None:
        return gradient, count
    total = earlier[1] + count
    share = count / mx.where(total > 0, total, 1)

    def mixed(old: Array, new: Array) -> Array:
        return (old * (1 - share) + new * share).astype(new.dtype)

    return tree_map(mixed, earlier[0], gradient), total


def share_of_this_worker(mean: MeanGradient) -> Tree:
    """Its gradient, scaled so that the plain average over all workers weighs each target alike."""
    mx = namespace("mlx")
    (gradient, count), workers = mean, mx.distributed.init().size()
    if workers == 1:
        return gradient
    total = mx.distributed.all_sum(count, stream=mx.cpu)
    return scaled(gradient, workers * count / mx.where(total > 0, total, 1))


def scaled(gradient: Tree, factor: Array | float) -> Tree:
    tree_map = importlib.import_module("mlx.utils").tree_map
    return tree_map(lambda x: (x * factor).astype(x.dtype), gradient)


def finite_weights(model: Any) -> Mapping[str, Array]:
    """Those that are being trained, by name. Raises `Diverged` if one is not finite."""
    mx, flatten = namespace("mlx"), importlib.import_module("mlx.utils").tree_flatten
    weights = dict(flatten(model.trainable_parameters()))
    verdicts = {name: mx.isfinite(x).all() for name, x in weights.items()}
    mx.eval(verdicts)
    for name, is_finite in verdicts.items():
        if not is_finite:
            raise Diverged(f"{name} is no longer finite")
    return weights
