"""The corners of the rules for transformations. The gated delta rule stands for every op."""

import io
from concurrent.futures import ThreadPoolExecutor

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.core import tracing
from mlxkernels.core.tracing import is_traced
from tests.support import arrays
from tests.support.delta_cases import OP, both_decays, cotangents, make, packed
from tests.support.oracle import relative_rms
from tests.support.oracles import gated_delta as oracle
from tests.support.targets import targets_of

TARGETS = targets_of("gated_delta_update")
readable = pytest.mark.targets(
    where=lambda t: not t.is_simulated,
    quick=lambda t: t.jit or t.kind == "mlx",
)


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


@pytest.mark.parametrize("case", [make(), packed([0, 7, 20])], ids=["rows", "packed"])
def test_mapping_over_cotangents_alone(case):
    given, (dy, d_state) = arrays.all_to("mlx", case), cotangents(case)

    def pull_back(dy):
        return mx.vjp(lambda v: OP(**given | {"v": v}), [given["v"]], [dy, mx.array(d_state)])[1][0]

    expected = oracle.gated_delta_gradients((dy, d_state), **case)["v"]
    assert relative_rms(mx.vmap(pull_back)(mx.array(dy)[None])[0], expected) < 1e-4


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
    assert relative_rms(mx.grad(along_ones)(given["gamma"]), expected) < 1e-4


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_traced_mlx_arrays_are_served_automatically(transform):
    case = make()
    given = arrays.all_to("mlx", case)

    def function(v):
        return OP(**given | {"v": v.reshape(case["v"].shape)})[0]

    y = transform(function)(given["v"][None]).reshape(case["v"].shape)
    assert relative_rms(y, oracle.gated_delta(**case)[0]) < 1e-5


@pytest.mark.parametrize("backend", ["jax", "metal-sim"])
def test_a_kernel_that_must_read_refuses_an_order_inside_mx_compile(monkeypatch, backend):
    monkeypatch.setenv("MLXKERNELS_NATIVE", "0")
    with pytest.raises(mk.UnsupportedError, match=r"cannot read arrays inside mx\.compile"):
        mx.compile(lambda case: OP(**case, backend=backend))(arrays.all_to("mlx", make()))


def test_and_gives_way_if_it_was_only_a_preference(monkeypatch, calls):
    monkeypatch.setenv("MLXKERNELS_BACKEND", "metal-sim")
    with pytest.warns(mk.FallbackWarning, match="MLXKERNELS_BACKEND=metal-sim cannot run"):
        y, _ = mx.compile(lambda case: OP(**case))(arrays.all_to("mlx", make()))
    assert relative_rms(y, oracle.gated_delta(**make())[0]) < 1e-5


def test_xla_is_not_chosen_for_mlx_arrays_inside_a_transformation(monkeypatch, calls):
    monkeypatch.setenv("MLXKERNELS_NATIVE", "0")
    given = arrays.all_to("mlx", make())
    with mx.stream(mx.cpu):
        OP(**given)
        mx.grad(lambda v: OP(**given | {"v": v})[0].sum())(given["v"])
    assert [call.variant for call in calls] == ["xla", "ops", "ops"]


@pytest.fixture(params=["compiled function", "link"])
def probe(request, monkeypatch):
    """A Mac has no C++ link to MLX, and asks a compiled function."""
    if request.param == "link":
        with mx.stream(mx.cpu):
            OP(**arrays.all_to("mlx", make()))
        assert tracing.mlx_probe().ask_mlx is not None
    else:
        monkeypatch.setattr(tracing.mlx_probe(), "ask_mlx", None)
    return tracing.mlx_probe()


def test_with_compiling_off_a_plain_call_is_not_taken_for_a_trace(probe, request):
    request.addfinalizer(mx.enable_compile)
    for switch in (mx.disable_compile, mx.enable_compile, mx.disable_compile):
        switch()
        seen = [probe.may_be_tracing()]
        mx.grad(lambda x, seen=seen: seen.append(probe.may_be_tracing()) or x)(mx.array(1.0))
        assert [*seen, probe.may_be_tracing()] == [False, True, False]


@pytest.mark.parametrize("changed", [lambda body: body, lambda body: lambda *arrays: None])
def test_a_change_in_mlx_that_fools_the_probe_is_loud(changed, monkeypatch):
    monkeypatch.setattr(mx, "compile", changed)
    with pytest.warns(mk.FallbackWarning, match="cannot tell whether a call is being traced"):
        cautious = tracing.mlx_probe.__wrapped__()
    mx.enable_compile()
    assert cautious.may_be_tracing()


def test_the_probe_passes_its_check_also_if_it_is_first_used_inside_a_trace():
    verdicts = [tracing.MlxProbe().is_right()]

    def function(x):
        verdicts.append(tracing.MlxProbe().is_right())
        return x.sum()

    for transform in (mx.grad, mx.vmap, mx.compile, lambda f: mx.grad(mx.checkpoint(f))):
        transform(function)(mx.ones((2, 2)))
    assert verdicts == [True] * 6


@pytest.mark.parametrize("compiles", [True, False], ids=["compile on", "compile off"])
def test_a_trace_is_recognised_without_evaluating(probe, compiles, request):
    if not compiles:
        mx.disable_compile()
        request.addfinalizer(mx.enable_compile)
    lazy, seen = mx.ones((2, 2)) + 1, []

    def function(x):
        seen.append((is_traced("mlx", [lazy, x + 1]), is_traced("mlx", [lazy])))
        return x.sum()

    for transform in (mx.grad, mx.vmap):
        transform(function)(mx.ones((2, 2)))
    assert set(seen) == {(True, False)}
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_traced, "mlx", [mx.array(1)]).result()
    graph = io.StringIO()
    mx.export_to_dot(graph, lazy)
    assert "Add" in graph.getvalue()


@pytest.mark.parametrize("compiles", [True, False], ids=["compile on", "compile off"])
def test_a_checkpointed_call_leaves_compilation_as_the_user_set_it(compiles, request):
    """The backward pass of a checkpoint makes every array look as it does with compilation off."""
    request.addfinalizer(mx.enable_compile)
    if not compiles:
        mx.disable_compile()
    case = packed([0, 7, 20])
    given, runs = arrays.all_to("mlx", case), []
    mx.grad(mx.checkpoint(lambda v: OP(**given | {"v": v})[0].sum()))(given["v"])

    @mx.compile
    def counted(x):
        runs.append(x)
        return x + 1

    for _ in range(3):
        counted(mx.array(1.0))
    assert len(runs) == (1 if compiles else 3)


def test_a_gradient_passes_through_an_op_whose_inputs_are_an_inner_gradient():
    """MLX no longer marks those inputs as traced, although the outer gradient depends on them."""
    case = make()
    given, (dy, d_state) = arrays.all_to("mlx", case), cotangents(case)

    def loss(v):
        same = mx.grad(lambda v: (v * v).sum() / 2)(v)
        return (OP(**given | {"v": same})[0] * mx.array(dy)).sum()

    expected = oracle.gated_delta_gradients((dy, 0 * d_state), **case)["v"]
    assert relative_rms(mx.grad(loss)(given["v"]), expected) < 1e-4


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


@pytest.mark.parametrize(
    "second", [jax.hessian, lambda f: jax.grad(lambda x: jax.grad(f)(x).sum())]
)
def test_a_second_derivative_of_a_kernel_in_jax_names_the_way_out(second, monkeypatch):
    def loss(x):
        return (mk.causal_conv1d(x, jax.numpy.ones((1, 1)))[0] ** 3).sum()

    x = jax.numpy.full((1, 1, 1), 2.0)
    with pytest.raises(mk.UnsupportedError, match=r"no second derivative.*MLXKERNELS_NATIVE=0"):
        second(loss)(x)
    monkeypatch.setenv("MLXKERNELS_NATIVE", "0")
    assert second(loss)(x).item() == pytest.approx(12.0)
