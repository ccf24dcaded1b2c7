"""Lets JAX differentiate a kernel, and runs a call on explicitly sharded arrays."""

from collections.abc import Mapping
from typing import Any, NoReturn

import jax

from mlxkernels.core.arrays import present
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.core.jax_arrays import varying_like
from mlxkernels.core.kernel import AnySignature, Run
from mlxkernels.core.op import Results, Role


def differentiable(signature: AnySignature, kernel: Run[Any], again: Run[Any]) -> Run[Any]:
    """The forward kernel inside one `jax.custom_vjp`. `again` plans the backward pass."""
    op = signature.op

    def forward(inputs: Any) -> Results:
        return tuple(kernel(inputs))

    def backward(inputs: Any, cotangents: Results) -> tuple[Any]:
        found = dict(zip(op.differentiable(inputs), again(inputs, cotangents), strict=True))
        given = op.given(inputs, *Role)
        return (op.record._make(found.get(name) if name in given else None for name in op.inputs),)

    wrapped = jax.custom_vjp(forward)
    wrapped.defvjp(lambda inputs: (forward(inputs), inputs), backward)

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        return wrapped(varying_like(inputs, inputs))

    return run


def without_derivative(signature: AnySignature, kernel: Run[Any]) -> Run[Any]:
    """A C++ kernel, which JAX differentiates only in a second derivative."""

    def refuse(primals: object, tangents: object) -> NoReturn:
        raise UnsupportedError(
            f"[{signature.op.name}] Its kernels have no second derivative in JAX. "
            "With MLXKERNELS_NATIVE=0 it runs in XLA, which has one."
        )

    wrapped = jax.custom_jvp(lambda inputs, cotangents: tuple(kernel(inputs, cotangents)))
    wrapped.defjvp(refuse)
    return lambda inputs, cotangents=(): wrapped(inputs, tuple(cotangents))


def explicit_mesh(inputs: Any) -> Any:
    """The mesh of these arrays, if their types say how they are sharded over it. Else None."""
    meshes = (jax.typeof(x).sharding.mesh for x in present(inputs))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def left_to_the_compiler(signature: AnySignature, first_inputs: Any, again: Run[Any]) -> Run[Any]:
    """Runs the call with automatic sharding inside, and shards each result like the inputs."""
    op = signature.op
    sharded_axes = _sharded_axes(signature, first_inputs)
    layouts = op.result_layouts or [""] * len(signature.results)
    specs = [_partition(layout, sharded_axes) for layout in layouts]
    mesh = explicit_mesh(first_inputs)
    if not signature.traced:  # outside `jax.set_mesh`, only the arrays know their devices
        shardings = (x.sharding for x in present(first_inputs))
        mesh = next(x.mesh for x in shardings if isinstance(x, jax.NamedSharding))
    inside = jax.sharding.auto_axes(
        lambda inputs: tuple(again(inputs)),
        out_sharding=tuple(jax.NamedSharding(mesh, spec) for spec in specs),
    )
    return lambda inputs, cotangents=(): inside(inputs)


def _sharded_axes(signature: AnySignature, inputs: Any) -> dict[str, Any]:
    """For each letter in the layouts, the mesh axes of the first input that is sharded along it."""
    found: dict[str, Any] = {}
    for name, x in signature.op.given(inputs, Role.TOKENS).items():
        layouts = (signature.op.inputs[name].layout or "").split("|")
        letters = next((axes.split() for axes in layouts if len(axes.split()) == x.ndim), [])
        for letter, mesh_axes in zip(letters, jax.typeof(x).sharding.spec, strict=False):
            if mesh_axes is not None:
                found.setdefault(letter, mesh_axes)
    return found


def _partition(layout: str, sharded_axes: Mapping[str, Any]) -> jax.sharding.PartitionSpec:
    """A mesh axis can serve only one axis of an array, so the first to ask for it gets it."""
    entries, used = [], set[str]()
    for letter in layout.split():
        entry = sharded_axes.get(letter, ())
        names = set(entry) if isinstance(entry, tuple) else {entry}
        entries.append(entry if names and not names & used else None)
        used |= names
    return jax.sharding.PartitionSpec(*entries)
