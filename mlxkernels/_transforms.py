"""Lets MLX differentiate and vectorise a kernel that it cannot see into."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlxkernels._arrays import Array, dtype_name, namespace, present, refill

Function = Callable[[Sequence[Array | None]], tuple[Array, ...]]
Arrays = Sequence[Array]


class Rules(NamedTuple):
    """Each function takes the same list of arguments, some of which may be None."""

    kernel: Function
    equivalent: Function  # in MLX ops, for forward mode and whatever has no backward kernel
    again: Function  # dispatches anew. With cotangents appended, it gives the floats' gradients
    has_backward: bool
    batched: Sequence[bool]  # for each argument: its first axis is the batch, as in the results


def is_transformed(arguments: Sequence[Array | None]) -> bool:
    """Whether these evaluated arrays are being differentiated, which MLX tells only by refusing."""
    mx, arrays = namespace("mlx"), present(arguments)
    try:
        mx.async_eval(mx.depends(arrays[:1], arrays))
    except ValueError:
        return True
    return False


def apply(rules: Rules, arguments: Sequence[Array | None]) -> tuple[Array, ...]:
    """The kernel's results, which MLX can then transform."""
    mx = namespace("mlx")

    # MLX miscounts the axes of a custom function that is given None, so it gets arrays alone.
    def whole(arrays: Arrays) -> list[Array | None]:
        return refill(arguments, arrays)

    def of_floats(arrays: Arrays) -> tuple[list[int], Callable[..., tuple[Array, ...]]]:
        indices = [i for i, x in enumerate(arrays) if "float" in dtype_name(x)]

        def function(*values: Array) -> tuple[Array, ...]:
            changed = dict(zip(indices, values, strict=True))
            return rules.equivalent(whole([changed.get(i, x) for i, x in enumerate(arrays)]))

        return indices, function

    def vjp(arrays: Arrays, cotangents: Arrays, _: object) -> Arrays:
        indices, function = of_floats(arrays)
        if rules.has_backward:
            gradients = rules.again([*whole(arrays), *cotangents])
        else:
            gradients = tuple(mx.vjp(function, [arrays[i] for i in indices], list(cotangents))[1])
        known = dict(zip(indices, gradients, strict=False))  # an absent state has one too
        return tuple(known[i] if i in known else mx.zeros_like(x) for i, x in enumerate(arrays))

    def jvp(arrays: Arrays, tangents: Sequence[Array | None]) -> Arrays:
        indices, function = of_floats(arrays)
        filled = [mx.zeros_like(arrays[i]) if tangents[i] is None else tangents[i] for i in indices]
        return tuple(mx.jvp(function, [arrays[i] for i in indices], filled)[1])

    def vmap(arrays: Arrays, axes: Sequence[int | None]) -> tuple[Arrays, Sequence[int]]:
        batched = [b for b, x in zip(rules.batched, arguments, strict=True) if x is not None]
        size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
        stacked = [
            mx.broadcast_to(x, (size, *x.shape)) if axis is None else mx.moveaxis(x, axis, 0)
            for x, axis in zip(arrays, axes, strict=True)
        ]
        if all(b or axis is None for b, axis in zip(batched, axes, strict=True)):
            rows = zip(batched, stacked, arrays, strict=True)
            joined = rules.again(whole([many.flatten(0, 1) if b else x for b, many, x in rows]))
            results = [x.reshape(size, len(x) // size, *x.shape[1:]) for x in joined]
        else:
            each = [rules.again(whole([x[i] for x in stacked])) for i in range(size)]
            results = [mx.stack(list(parts)) for parts in zip(*each, strict=True)]
        return tuple(results), (0,) * len(results)

    wrapped = mx.custom_function(lambda *arrays: rules.kernel(whole(arrays)))
    wrapped.vjp(vjp)
    wrapped.jvp(jvp)
    wrapped.vmap(vmap)
    return wrapped(*present(arguments))
