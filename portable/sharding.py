"""Inside `jax.shard_map`, every array's type says over which mesh axes it varies."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def varying_like(tree: Tree, others: Any) -> Tree:
    """`tree`, varying over every axis that one of `others` does. Elsewhere this does nothing.

    The gradient of a replicated parameter that passes through here is summed over those axes.
    """
    axes = frozenset().union(*map(_axes, jax.tree.leaves(others)))

    def widened(x: Any) -> Any:
        return jax.lax.pcast(x, tuple(missing), to="varying") if (missing := axes - _axes(x)) else x

    return jax.tree.map(widened, tree) if axes else tree


def _axes(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying
