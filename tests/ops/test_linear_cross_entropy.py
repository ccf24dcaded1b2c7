"""`mk.linear_cross_entropy`, against all the logits in float64."""

import io

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.ops.linear_cross_entropy import blocks as head_blocks
from mlxkernels.ops.linear_cross_entropy import gradients as head_gradients
from tests.support.cases import full
from tests.support.oracle import relative_rms

WORDS, WIDTH = 200, 64


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """The vocabulary then has a short block, and three whole ones."""
    monkeypatch.setattr(head_blocks, "_BLOCK_LOGITS", 1)
    monkeypatch.setattr(head_blocks, "_LEAST_WORDS", 64)
    head_gradients._in_jax.cache_clear()
    yield
    head_gradients._in_jax.cache_clear()


def wide(x):
    return np.array(x.astype(mx.float32) if isinstance(x, mx.array) else x).astype(np.float64)


def expected(hidden, weight, targets, factors):
    """The losses, and the gradients of their weighted sum by the hidden states and the weight."""
    hidden, weight, targets, factors = wide(hidden), wide(weight), np.array(targets), wide(factors)
    logits = hidden @ weight.T
    logprobs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    is_target, counts = np.arange(len(weight)) == targets[..., None], targets >= 0
    signal = (np.exp(logprobs) - is_target) * (factors * counts)[..., None]
    by_weight = signal.reshape(-1, len(weight)).T @ hidden.reshape(-1, hidden.shape[-1])
    return -(logprobs * is_target).sum(axis=-1), signal @ weight, by_weight


def make(dtype="float32", words=WORDS):
    mx.random.seed(0)
    hidden = mx.random.normal((2, 19, WIDTH)).astype(getattr(mx, dtype))
    weight = (0.4 * mx.random.normal((words, WIDTH))).astype(hidden.dtype)
    targets = mx.random.randint(0, words, (2, 19))
    targets[0, :5] = mx.minimum(mx.array([0, 7, 8, 199, -100]), words - 1)  # the ends of blocks
    return hidden, weight, targets, mx.random.normal((2, 19))


def to_jax(x):
    return (
        jnp.array(wide(x), str(x.dtype).rpartition(".")[2])
        if "float" in str(x.dtype)
        else jnp.array(np.array(x))
    )


def ours(library, arrays, factors, wrt, transform=lambda function: function, **options):
    """The losses and the gradients. `arrays` are the arguments that go by position."""
    if library == "jax":
        arrays, factors = list(map(to_jax, arrays)), to_jax(factors)

    def total(*given):
        return (mk.linear_cross_entropy(*given, **options) * factors).sum()

    gradients = transform((jax if library == "jax" else mx).grad(total, argnums=wrt))(*arrays)
    gradients = gradients if isinstance(gradients, tuple) else [gradients]
    return mk.linear_cross_entropy(*arrays, **options), *gradients


def assert_close(got, wanted, tolerance=1e-5):
    assert str(got[0].dtype).endswith("float32")
    for x, y, bound in zip(got, wanted, [1e-5, tolerance, tolerance], strict=False):
        assert x.shape == y.shape
        assert relative_rms(wide(x), y) < bound


@pytest.mark.parametrize(
    ("library", "dtype", "backend"),
    [
        ("mlx", "float32", None),
        ("mlx", "bfloat16", None),
        ("mlx", "float16", None),
        ("mlx", "float32", "mlx"),
        ("jax", "float32", None),
        full("jax", "bfloat16", None),
    ],
)
def test_a_dense_head(library, dtype, backend):
    hidden, weight, targets, factors = case = make(dtype)
    got = ours(library, [hidden, weight, targets], factors, (0, 1), backend=backend)
    assert_close(got, expected(*case), 1e-5 if dtype == "float32" else 4e-3)


@pytest.mark.parametrize(
    ("library", "options"),
    [
        ("mlx", {"bits": 4}),
        full("jax", {"bits": 4}),
        full("mlx", {"bits": 6, "group_size": 32}),
        full("mlx", {"mode": "mxfp4"}),
        full("mlx", {"mode": "mxfp8"}),
    ],
    ids=str,
)
def test_a_quantized_head(library, options):
    hidden, weight, targets, factors = make()
    codes, *rest = mx.quantize(weight, **options)
    loss, by_hidden, by_weight = expected(
        hidden, mx.dequantize(codes, *rest, **options), targets, factors
    )
    wrt = (0, 4) if "bits" in options else (0,)
    got = ours(library, [hidden, codes, targets, *rest], factors, wrt, **options)
    assert_close(got, [loss, by_hidden, by_weight.reshape(*rest[0].shape, -1).sum(axis=2)])


def test_a_quantized_head_with_16_bit_activations_beats_rounded_logits():
    hidden, weight, targets, factors = make("bfloat16")
    codes, *rest = mx.quantize(weight)
    exact = mx.dequantize(codes, *(x.astype(mx.float32) for x in rest))
    wanted = expected(hidden, exact, targets, factors)
    loss, gradient = ours("mlx", [hidden, codes, targets, *rest], factors, (0,))
    assert relative_rms(loss, wanted[0]) < 1e-4
    assert relative_rms(wide(gradient), wanted[1]) < 4e-3


def test_mlxs_own_products_take_it_on_a_gpu(gpu, calls):
    hidden, weight, targets, factors = make()
    codes, *rest = mx.quantize(weight)
    wanted = expected(hidden, mx.dequantize(codes, *rest), targets, factors)
    assert_close(ours("mlx", [hidden, codes, targets, *rest], factors, (0,)), wanted)
    assert {call.variant for call in calls if call[0::3] == ("linear", "forward")} == {"fused"}
    got = ours("mlx", [hidden, weight, targets], factors, (0, 1))
    assert_close(got, expected(hidden, weight, targets, factors))


@pytest.mark.parametrize(("library", "transform"), [full("mlx", mx.compile), full("jax", jax.jit)])
def test_it_compiles(library, transform):
    hidden, weight, targets, factors = case = make()
    assert_close(
        ours(library, [hidden, weight, targets], factors, (0, 1), transform), expected(*case)
    )


@pytest.mark.parametrize("words", [1, 64, 65])
def test_any_vocabulary_and_numpy_arrays(words):
    case = make(words=words)
    got = mk.linear_cross_entropy(*map(np.array, case[:3]))
    np.testing.assert_allclose(got, expected(*case)[0], rtol=1e-4, atol=1e-6)
    nothing = mk.linear_cross_entropy(case[0][:0], case[1], case[2][:0])
    assert nothing.shape == (0, 19)


def test_a_sure_model_and_huge_logits_lose_no_digits():
    _, weight, targets, factors = make()
    targets = mx.abs(targets)
    for hidden in (2 * weight[targets], 500 * mx.random.normal((2, 19, WIDTH))):
        wanted = expected(hidden, weight, targets, factors)
        loss, gradient = ours("mlx", [hidden, weight, targets], factors, (0,))
        np.testing.assert_allclose(loss, wanted[0], rtol=1e-4, atol=1e-12)
        assert relative_rms(gradient, wanted[1]) < 1e-3


def test_an_ignored_token_may_hold_nan():
    hidden, weight, targets, factors = case = make()
    wanted, hidden = expected(*case), mx.where(targets[..., None] < 0, mx.nan, hidden)
    assert_close(ours("mlx", [hidden, weight, targets], factors, (0, 1)), wanted)


def test_a_frozen_head_costs_two_products_for_each_block(calls):
    hidden, weight, targets, _ = make()
    function = mx.value_and_grad(lambda x: mk.linear_cross_entropy(x, weight, targets).sum())
    graph = io.StringIO()
    mx.export_to_dot(graph, *function(hidden))
    assert graph.getvalue().count('"linear') == 2 * 4


def test_what_it_cannot_differentiate_is_refused():
    hidden, weight, targets, _ = make()

    def total(x):
        return mk.linear_cross_entropy(x, weight, targets).sum()

    with pytest.raises(mk.UnsupportedError, match="no forward mode or second derivative"):
        mx.grad(lambda x: mx.grad(total)(x).square().sum())(hidden)
    with pytest.raises(mk.UnsupportedError, match="no forward mode or second derivative"):
        mx.jvp(total, [hidden], [hidden])


def test_mistakes():
    hidden, weight, targets, _ = make()
    for arguments, error, message in [
        (
            (hidden, weight, targets[:, 1:]),
            ValueError,
            r"targets \(2, 18\); expected \[\.\.\., D\]",
        ),
        ((hidden, weight, 1.0 * targets), TypeError, "targets has dtype float32"),
        ((hidden, weight[:, 1:], targets), ValueError, r"expected \[V, D=64\]"),
        ((hidden, weight, targets + 1), ValueError, "a target is 200; the head has only 200 words"),
        ((hidden, mx.quantize(weight)[0], targets), TypeError, "needs its scales"),
        ((hidden, weight, np.array(targets)), TypeError, "targets"),
    ]:
        with pytest.raises(error, match=rf"\[linear_cross_entropy\] .*{message}"):
            mk.linear_cross_entropy(*arguments)
    traced = mx.vmap(lambda x, t: mk.linear_cross_entropy(x, weight, t))(hidden, targets + 1)
    assert (mx.isnan(traced) == (targets == 199)).all()


def test_wide_targets_do_not_wrap():
    hidden, weight, _, _ = make()
    targets = mx.array(np.array([[-(2**32), 2**32 + 1, 1]]))
    (losses,) = mx.vmap(lambda x, t: mk.linear_cross_entropy(x, weight, t))(hidden[:1, :3], targets)
    assert (losses[0].item(), mx.isnan(losses[1]).item(), losses[2].item() > 0) == (0, True, True)
