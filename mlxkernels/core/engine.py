"""The loops and derivatives that an array form needs, which MLX and JAX spell differently."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from mlxkernels.core.arrays import Array, Namespace

Arrays: TypeAlias = Sequence[Array]


class Engine(NamedTuple):
    """An array form is written once against this, and so runs in both libraries."""

    xp: Namespace
    # As `jax.lax.scan(step, carry, xs, reverse=...)`, over nested tuples of arrays.
    scan: Callable[..., tuple[Any, Any]]
    # As `jax.lax.fori_loop(first, stop, body, running)`.
    fold: Callable[[Any, Any, Callable[[Any, Arrays], Arrays], Arrays], Arrays]
    # Calls a function with each index below a count, and stacks the results. The function also
    # gets the arrays, if any, that its work should come after.
    each: Callable[[Callable[[Any, Arrays], Arrays], int], Arrays]
    # Gives the gradients of a function, from its arguments and the cotangents of its results.
    vjp: Callable[[Callable[..., Arrays], Arrays, Arrays], Arrays]
    # Gives back its first arrays, which a lazy library then computes only after the second.
    after: Callable[[Arrays, Arrays], Arrays]
    traces_loops: bool  # the bounds of `fold` may be arrays whose values are not known yet
    block: int  # the most tokens that a recurrence takes at once
    cheap_loops: bool = False  # a step of `scan` costs no launch
