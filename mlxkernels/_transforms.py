"""Lets MLX differentiate and vectorise a kernel that it cannot see into."""

import itertools
from collections.abc import Callable, Sequence

from mlxkernels._arrays import Array, dtype_name, namespace, present, refill

Function = Callable[..., tuple[Array, ...]]
Arguments = Sequence[Array | None]


def is_transformed(arguments: Arguments) -> bool:
    """Whether these evaluated arrays are being differentiated, which MLX tells only by refusing."""
    mx, arrays = namespace("mlx"), present(arguments)
    try:
        mx.async_eval(mx.depends(arrays[:1], arrays))
    except ValueError:
        return True
    return False


def transformable(kernel: Function, equivalent: Function, backward: Function | None) -> Function:
    """`kernel`, with the derivatives and the vmap of `equivalent`, which is made of MLX ops.

    `backward(*arguments, *cotangents)`, if given, has the gradients of the leading arguments.
    """
    mx = namespace("mlx")

    def of_floats(arguments: Arguments) -> tuple[Arguments, Function]:
        floats = [None if x is None or "float" not in dtype_name(x) else x for x in arguments]

        def function(*values: Array) -> tuple[Array, ...]:
            pairs = zip(refill(floats, values), arguments, strict=True)
            return equivalent(*(old if new is None else new for new, old in pairs))

        return floats, function

    def vjp(arguments: Arguments, cotangents: Sequence[Array], _: object) -> Arguments:
        if backward is None:
            floats, function = of_floats(arguments)
            gradients = refill(floats, mx.vjp(function, present(floats), list(cotangents))[1])
        else:
            gradients = list(backward(*arguments, *cotangents))
        # MLX expects a gradient for every array, a mask too.
        pairs = itertools.zip_longest(gradients, arguments)
        return tuple(x if x is None else mx.zeros_like(x) if g is None else g for g, x in pairs)

    def jvp(arguments: Arguments, tangents: Arguments) -> Arguments:
        floats, function = of_floats(arguments)
        pairs = zip(floats, tangents, strict=True)
        filled = [mx.zeros_like(x) if t is None else t for x, t in pairs if x is not None]
        return tuple(mx.jvp(function, present(floats), filled)[1])

    def vmap(arguments: Arguments, axes: Sequence[int | None]) -> tuple[Arguments, Sequence[int]]:
        in_axes = tuple(axis for x, axis in zip(arguments, axes, strict=True) if x is not None)
        mapped = mx.vmap(lambda *values: equivalent(*refill(arguments, values)), in_axes)
        results = mapped(*present(arguments))
        return results, (0,) * len(results)

    wrapped = mx.custom_function(kernel)
    wrapped.vjp(vjp)
    wrapped.jvp(jvp)
    wrapped.vmap(vmap)
    return wrapped
