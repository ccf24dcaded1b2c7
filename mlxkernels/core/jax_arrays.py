"""Where JAX arrays lie, and how they vary inside `jax.shard_map`. JAX is loaded by then."""

import sys
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

Tree = TypeVar("Tree")


def placement(arrays: Iterable[Any]) -> object:
    """The device to which one of these concrete arrays is committed, or None."""
    for x in arrays:
        if getattr(x, "committed", False):
            return min(x.devices(), key=lambda device: device.id)
    return None


def devices_of(x: Any) -> set[Any]:
    """The devices that hold a concrete array."""
    return x.devices()


def is_spread_by_the_compiler(x: Any) -> bool:
    """Whether a traced array lies on a mesh over which XLA is free to shard it."""
    mesh = sys.modules["jax"].typeof(x).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def surroundings(arrays: Iterable[Any]) -> Hashable:
    """All that decides on which devices JAX would run a call of these JAX or NumPy arrays."""
    if (jax := sys.modules.get("jax")) is None:
        return None
    found = [jax.config.jax_default_device]
    for x in arrays:
        if isinstance(x, jax.core.Tracer):
            found.append(jax.typeof(x).sharding)
        elif isinstance(x, jax.Array):
            found.append(x.sharding)
    return tuple(found)


def varying_like(tree: Tree, others: object) -> Tree:
    """`tree`, varying over every mesh axis that one of `others` does.

    Outside `jax.shard_map` this does nothing. Inside, the gradient of a replicated parameter that
    passes through here is summed over those axes.
    """
    jax = sys.modules["jax"]

    def axes_of(x: object) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    wanted = frozenset[str]().union(*map(axes_of, jax.tree.leaves(others)))

    def widened(x: object) -> object:
        lacking = wanted - axes_of(x)
        return jax.lax.pcast(x, tuple(lacking), to="varying") if lacking else x

    return jax.tree.map(widened, tree) if wanted else tree
