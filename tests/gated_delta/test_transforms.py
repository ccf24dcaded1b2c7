"""The op inside MLX's and JAX's transformations."""

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from tests import arrays, oracle
from tests.gated_delta.cases import OP, make

FLOATS = ("q", "k", "v", "gamma", "beta", "initial_state")
readable = pytest.mark.targets(where=lambda t: t.kind == "jax" or t.backend in ("mlx", "metal"))


@readable
def test_compiled(target):
    case, compile_ = make(masked=True), {"jax": jax.jit, "mlx": mx.compile}[target.kind]
    results = compile_(lambda case: target.call(OP, **case))(arrays.all_to(target.kind, case))
    target.assert_close(list(map(arrays.to_numpy, results)), oracle.gated_delta(**case))


@readable
def test_vmap_over_some_arguments(target):
    case, library = make(B=2, masked=True), {"jax": jax, "mlx": mx}[target.kind]
    values = np.stack([case["v"], 1 - case["v"], case["v"] ** 2], axis=1)
    given = arrays.all_to(target.kind, case)
    mapped = library.vmap(lambda v: target.call(OP, **given | {"v": v}), in_axes=1)
    results = list(map(arrays.to_numpy, mapped(arrays.to_library(values, target.kind))))
    for i in range(3):
        target.assert_close(
            [x[i] for x in results], oracle.gated_delta(**case | {"v": values[:, i]})
        )


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_derivative_in_a_random_direction(target, mode):
    case, direction, weights = (make(masked=True, seed=seed) for seed in range(3))
    library = {"jax": jax, "mlx": mx}[target.kind]
    given, along, weigh = (arrays.all_to(target.kind, c) for c in (case, direction, weights))

    def loss(*floats):
        y, state = target.call(OP, **dict(zip(FLOATS, floats, strict=True)), mask=given["mask"])
        return (y * weigh["v"]).sum() + (state * weigh["initial_state"]).sum()

    def exact_loss(step):
        moved = {name: case[name] + step * direction[name].astype(float) for name in FLOATS}
        y, state = oracle.gated_delta(**moved, mask=case["mask"])
        return (y * weights["v"]).sum() + (state * weights["initial_state"]).sum()

    point, tangents = ([c[name] for name in FLOATS] for c in (given, along))
    if mode == "reverse":
        gradients = library.grad(loss, argnums=tuple(range(6)))(*point)
        slope = sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True))
    else:
        slope = library.jvp(loss, point, tangents)[1]
    expected = (exact_loss(1e-6) - exact_loss(-1e-6)) / 2e-6
    np.testing.assert_allclose(np.ravel(slope), expected, rtol=target.tolerance(hard=True))


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_traced_mlx_arrays_are_served_automatically(transform):
    case = make()
    given = arrays.all_to("mlx", case)

    def function(v):
        return OP(**given | {"v": v.reshape(case["v"].shape)})[0]

    y = transform(function)(given["v"][None]).reshape(case["v"].shape)
    assert oracle.relative_rms(y, oracle.gated_delta(**case)[0]) < 1e-5


@pytest.mark.parametrize("backend", ["jax", "metal-sim"])
def test_backends_that_must_read_refuse_traced_mlx_arrays(backend):
    with pytest.raises(mk.UnsupportedError, match=r"cannot read arrays inside mx\.compile"):
        mx.compile(lambda case: OP(**case, backend=backend))(arrays.all_to("mlx", make()))


def test_mlx_refuses_traced_jax_arrays():
    with pytest.raises(mk.UnsupportedError, match="inside a JAX transformation"):
        jax.jit(lambda case: OP(**case, backend="mlx"))(make())


@pytest.mark.parametrize("per_key", [False, True])
def test_lowers_for_cuda_without_the_cpu_kernel_or_tf32(per_key):
    exported = jax.export.export(jax.jit(lambda case: OP(**case)), platforms=["cuda"])
    module = exported(make(T=2100, per_key=per_key)).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert "custom_call" not in module
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("per_key", [False, True])
def test_the_gpu_form_of_the_xla_program(per_key):
    """A GPU takes far larger blocks than a CPU. Any device can run that program."""
    from mlxkernels._math.gated_delta import Inputs, Options
    from mlxkernels.portable.gated_delta import xla

    case = make(T=1100, per_key=per_key, masked=True)
    results = jax.jit(lambda x: xla(x, Options(False, 1.0, False), "default"))(
        Inputs(*case.values())
    )
    for got, expected in zip(results, oracle.gated_delta(**case), strict=True):
        assert oracle.relative_rms(got, expected) < 1e-5
