"""The op inside MLX's and JAX's transformations."""

import functools

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels._math import blocks
from mlxkernels._math import gated_delta as rule
from mlxkernels.portable.programs import GPU
from tests import arrays, oracle
from tests.gated_delta.cases import OP, both_decays, check_gradients, cotangents, make, packed
from tests.targets import Target

readable = pytest.mark.targets(
    where=lambda t: t.kind == "jax" or t.backend in ("mlx", "metal"),
    quick=lambda t: t.jit or t.kind == "mlx",
)


@readable
def test_compiled(target):
    case, compile_ = make(masked=True), {"jax": jax.jit, "mlx": mx.compile}[target.kind]
    results = compile_(lambda case: target.call(OP, **case))(arrays.all_to(target.kind, case))
    target.assert_close(list(map(arrays.to_numpy, results)), oracle.gated_delta(**case))


@readable
@pytest.mark.parametrize("is_packed", [False, True], ids=["rows", "packed"])
def test_vmap_over_some_arguments(target, is_packed):
    case = (packed([0, 7, 20]) if is_packed else make(B=2, masked=True)) | {"initial_state": None}
    library = {"jax": jax, "mlx": mx}[target.kind]
    values = np.stack([case["v"], 1 - case["v"], case["v"] ** 2], axis=1)
    given = arrays.all_to(target.kind, case)
    mapped = library.vmap(lambda v: target.call(OP, **given | {"v": v}), in_axes=1)
    results = list(map(arrays.to_numpy, mapped(arrays.to_library(values, target.kind))))
    for i in range(3):
        target.assert_close(
            [x[i] for x in results], oracle.gated_delta(**case | {"v": values[:, i]})
        )


def loss_of(target, case):
    """A function of v and gamma, and the gradients of that function."""
    given, weights = arrays.all_to(target.kind, case), cotangents(case)
    dy, d_state = (arrays.to_library(x, target.kind) for x in weights)

    def loss(v, gamma):
        y, state = target.call(OP, **given | {"v": v, "gamma": gamma})
        return (y * dy).sum() + (state * d_state).sum()

    return loss, given["v"], given["gamma"], oracle.gated_delta_gradients(weights, **case)


@readable
@pytest.mark.parametrize("order", ["compile(grad)", "vmap(grad)", "grad(vmap)", "grad(checkpoint)"])
def test_gradient_among_other_transformations(target, order):
    loss, v, gamma, expected = loss_of(target, make(masked=True))
    library, compile_ = {"jax": (jax, jax.jit), "mlx": (mx, mx.compile)}[target.kind]
    grad, twice = (
        functools.partial(library.grad, argnums=1),
        gamma[None] + arrays.to_library(np.zeros((2, 1, 1, 1), "f"), target.kind),
    )
    function = {
        "compile(grad)": lambda: compile_(grad(loss))(v, gamma),
        "vmap(grad)": lambda: library.vmap(grad(loss), in_axes=(None, 0))(v, twice)[1],
        "grad(vmap)": lambda: grad(lambda *a: library.vmap(loss, (None, 0))(*a).sum())(v, twice)[1],
        "grad(checkpoint)": lambda: grad(library.checkpoint(loss))(v, gamma),
    }[order]
    target.assert_gradient(arrays.to_numpy(function()), expected["gamma"])


@pytest.mark.targets(where=lambda target: target.kind == "mlx")
def test_forward_mode_in_mlx(target):
    loss, v, gamma, expected = loss_of(target, make(masked=True))
    (slope,) = mx.jvp(lambda gamma: loss(v, gamma), [gamma], [gamma])[1]
    assert slope.item() == pytest.approx((expected["gamma"] * np.array(gamma)).sum(), rel=1e-4)


@pytest.mark.parametrize("case", [make(), packed([0, 7, 20])], ids=["rows", "packed"])
def test_mapping_over_cotangents_alone(case):
    given, (dy, d_state) = arrays.all_to("mlx", case), cotangents(case)

    def pull_back(dy):
        return mx.vjp(lambda v: OP(**given | {"v": v}), [given["v"]], [dy, mx.array(d_state)])[1][0]

    expected = oracle.gated_delta_gradients((dy, d_state), **case)["v"]
    assert oracle.relative_rms(mx.vmap(pull_back)(mx.array(dy)[None])[0], expected) < 1e-4


def test_second_derivative_in_mlx():
    case = make()
    given, weights = arrays.all_to("mlx", case), cotangents(case)

    def along_ones(gamma):
        function, primal = lambda gamma: OP(**given | {"gamma": gamma}), [gamma]
        return mx.vjp(function, primal, list(map(mx.array, weights)))[1][0].sum()

    up, down = (
        oracle.gated_delta_gradients(weights, **case | {"gamma": case["gamma"].astype(float) + h})
        for h in (1e-6, -1e-6)
    )
    expected = (up["gamma"] - down["gamma"]) / 2e-6
    assert oracle.relative_rms(mx.grad(along_ones)(given["gamma"]), expected) < 1e-4


def test_mlx_arrays_through_xla(monkeypatch):
    monkeypatch.setenv("MLXKERNELS_NATIVE", "0")
    check_gradients(Target("jax", "xla", "mlx"), packed([0, 7, 20]))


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


def gradients_of(case):
    return jax.grad(lambda case: sum((x**2).sum() for x in OP(**case)), allow_int=True)(case)


@both_decays
def test_lowers_for_cuda_without_the_cpu_kernel_or_tf32(per_key):
    exported = jax.export.export(jax.jit(gradients_of), platforms=["cuda"])
    module = exported(packed([0, 100, 2100], per_key=per_key)).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert "custom_call" not in module
    assert products
    assert all("HIGHEST" in line for line in products)


def test_the_gpu_form_of_the_xla_program():
    """A GPU takes far larger blocks than a CPU. Any device can run that program."""
    case = make(T=1100, masked=True)
    inputs, options, weights = (
        rule.Inputs(*case.values()),
        rule.Options(False, 1.0, False),
        cotangents(case),
    )

    @jax.jit
    def both(inputs):
        return [x for dy in ((), weights) for x in blocks.run(GPU, rule, inputs, options, dy)]

    expected = *oracle.gated_delta(**case), *oracle.gated_delta_gradients(weights, **case).values()
    with jax.default_matmul_precision("highest"):
        for got, want in zip(both(inputs), expected, strict=True):
            assert oracle.relative_rms(got, want) < 1e-5
