"""Lets MLX differentiate and vectorise a kernel that it cannot see into."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, dtype_name, namespace
from mlxkernels.core.kernel import AnySignature, Run
from mlxkernels.core.op import Results, Role
from mlxkernels.core.tracing import mlx_probe


class Rules(NamedTuple):
    """What the transformations of one bound kernel are built from."""

    kernel: Run[Any]
    equivalent: Run[Any]  # in MLX ops, for forward mode and for the gradient of a gradient
    again: Run[Any]  # plans a call anew: a backward pass if it is given cotangents


def transformable(signature: AnySignature, rules: Rules) -> Run[Any]:
    """The kernel with its rules.

    MLX computes all results of a custom function if it needs one. In an op without states each
    parameter's gradient has work of its own, so it gets a function of its own, which a frozen
    parameter never runs.
    """
    op = signature.op
    if signature.direction == "forward" or op.states or not op.declared(Role.PARAMETER):
        return _with_rules(signature, rules)
    by_token = signature.by_token
    groups = [[i for i, has_tokens in enumerate(by_token) if has_tokens]]
    groups += [[i] for i, has_tokens in enumerate(by_token) if not has_tokens]
    parts = [
        _with_rules(signature, Rules._make(_only(group, x) for x in rules)) for group in groups
    ]

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        found: dict[int, Array] = {}
        for group, part in zip(groups, parts, strict=True):
            found.update(zip(group, part(inputs, cotangents), strict=True))
        return [found[i] for i in range(len(found))]

    return run


def _only(indices: Sequence[int], whole: Run[Any]) -> Run[Any]:
    def run(inputs: Any, cotangents: Results = ()) -> Results:
        results = whole(inputs, cotangents)
        return [results[i] for i in indices]

    return run


def _with_rules(signature: AnySignature, rules: Rules) -> Run[Any]:
    """The kernel inside one `mx.custom_function`, which is made now and kept."""
    transforms = _Transforms(signature, rules)
    kernel, given, may_be_tracing = rules.kernel, transforms.given, mlx_probe().may_be_tracing
    wrapped = namespace("mlx").custom_function(transforms.forward)
    wrapped.vjp(transforms.vjp)
    wrapped.jvp(transforms.jvp)
    wrapped.vmap(transforms.vmap)

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        # Outside a transformation the rules would only cost time, and keep a state from being
        # updated in place.
        if not may_be_tracing():
            return kernel(inputs, cotangents)
        # MLX miscounts the axes of a custom function that is given None, so it gets arrays alone.
        return wrapped(*itertools.compress(inputs, given), *cotangents)

    return run


def _listed(arguments: Any) -> list[Any]:
    """MLX hands a rule the lone argument of a function without a tuple around it."""
    return list(arguments) if isinstance(arguments, tuple) else [arguments]


class _Transforms:
    """Each method takes flat arrays: the inputs that were given, and then any cotangents."""

    def __init__(self, signature: AnySignature, rules: Rules) -> None:
        self._signature, self._rules, self._mx = signature, rules, namespace("mlx")
        self._record = signature.op.record
        self.given = [spec is not None for spec in signature.specs]
        self._names = list(signature.op.given(signature.specs, *Role))
        self._count = len(self._names)
        # Where each input lies among the flat arrays. An absent one has -1.
        self._places = [
            self._names.index(name) if name in self._names else -1 for name in self._record._fields
        ]

    def forward(self, *arrays: Array) -> Results:
        return tuple(self._rules.kernel(*self._unflatten(arrays)))

    def vjp(self, primals: Any, cotangents: Results, results: Results) -> Results:
        arrays = _listed(primals)
        if self._signature.direction == "forward":
            signals = [x.astype(like.dtype) for x, like in zip(cotangents, results, strict=True)]
            inputs, _ = self._unflatten(arrays)
            names = self._signature.op.differentiable(inputs)
            by_name = dict(zip(names, self._rules.again(inputs, signals), strict=True))
            known = {i: by_name[name] for i, name in enumerate(self._names) if name in by_name}
        else:
            indices, function = self._equivalent_of_floats(arrays)
            found = self._mx.vjp(function, [arrays[i] for i in indices], list(cotangents))[1]
            known = dict(zip(indices, found, strict=True))
        return tuple(
            known[i] if i in known else self._mx.zeros_like(x) for i, x in enumerate(arrays)
        )

    def jvp(self, primals: Any, tangents: Any) -> Results:
        arrays, given = _listed(primals), _listed(tangents)
        indices, function = self._equivalent_of_floats(arrays)
        filled = [self._mx.zeros_like(arrays[i]) if given[i] is None else given[i] for i in indices]
        return tuple(self._mx.jvp(function, [arrays[i] for i in indices], filled)[1])

    def vmap(self, primals: Any, mapped_axes: Any) -> tuple[Results, Sequence[int]]:
        mx, arrays, axes = self._mx, _listed(primals), _listed(mapped_axes)
        size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
        stacked = [
            mx.broadcast_to(x, (size, *x.shape)) if axis is None else mx.moveaxis(x, axis, 0)
            for x, axis in zip(arrays, axes, strict=True)
        ]
        batched = self._batched(len(arrays))
        if all(has_rows or axis is None for has_rows, axis in zip(batched, axes, strict=True)):
            # The mapped axis joins the batch, and one call serves.
            triples = zip(batched, stacked, arrays, strict=True)
            rows = [many.flatten(0, 1) if has_rows else x for has_rows, many, x in triples]
            joined = self._rules.again(*self._unflatten(rows))
            results = [x.reshape(size, len(x) // size, *x.shape[1:]) for x in joined]
        else:
            calls = [self._unflatten([x[i] for x in stacked]) for i in range(size)]
            each = [self._rules.again(*arguments) for arguments in calls]
            results = [mx.stack(list(parts)) for parts in zip(*each, strict=True)]
        return tuple(results), (0,) * len(results)

    def _unflatten(self, arrays: Sequence[Array]) -> tuple[Any, Results]:
        inputs = self._record._make(None if i < 0 else arrays[i] for i in self._places)
        return inputs, arrays[self._count :]

    def _equivalent_of_floats(self, arrays: Sequence[Array]) -> tuple[list[int], Any]:
        """Which arrays are floats, and the equivalent as a function of those."""
        indices = [i for i, x in enumerate(arrays) if "float" in dtype_name(x)]

        def function(*values: Array) -> Results:
            changed = dict(zip(indices, values, strict=True))
            moved = [changed.get(i, x) for i, x in enumerate(arrays)]
            return tuple(self._rules.equivalent(*self._unflatten(moved)))

        return indices, function

    def _batched(self, count: int) -> list[bool]:
        """For each flat array, whether a mapped axis can join its first."""
        op, specs = self._signature.op, self._signature.specs
        apart = [Role.OFFSETS, Role.MEMORY, Role.CONSTANT]
        if self._signature.direction == "backward":
            apart.append(Role.PARAMETER)  # its gradient is summed over the rows
        if op.given(specs, *apart):
            return [False] * count
        parameters = op.given(specs, Role.PARAMETER)
        return [name not in parameters for name in self._names] + [True] * (count - self._count)
