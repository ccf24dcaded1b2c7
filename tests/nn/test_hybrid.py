"""Attention, KDA, packing and padding in `mlxkernels.nn`, against mlx-lm's stock layers."""

import copy
import itertools
import re
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models import base, llama, qwen3

import mlxkernels as mk
from tests.support import models, nn_layers
from tests.support.cases import full
from tests.support.oracle import relative_rms

NAMES = ["qwen3_5", "mamba", "mamba2", "kimi_linear", "llama", "qwen3"]
WINDOW = 5  # of the layer that is compared with Qwen3's


def pair(name):
    """Our layer, the stock one with the same weights, and the stock one as a function of x."""
    if name in ("qwen3_5", "mamba", "mamba2"):
        ours, stock, _ = nn_layers.pair(name)
        return ours, stock, lambda x: stock(x, None)
    if name == "kimi_linear":
        stock = models.build(name).layers[0].self_attn
        ours = mk.nn.KimiDeltaAttention(32, 2, head_dim=32, eps=stock.o_norm.eps)
        ours.load_weights(tree_flatten(stock.parameters()))
        return ours, stock, stock
    mx.random.seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    rope = {"rope_theta": 100.0, "rope_traditional": False, "rope_scaling": None}
    others = {"max_position_embeddings": 64, "attention_bias": True, "rms_norm_eps": 1e-6}
    stock = {"llama": llama, "qwen3": qwen3}[name].Attention(
        SimpleNamespace(**sizes, **rope, **others)
    )
    options = {"bias": True} if name == "llama" else {"qk_norm": True, "window": WINDOW}
    ours = mk.nn.Attention(32, 4, num_kv_heads=2, head_dim=16, rope=mk.Rope(base=100.0), **options)
    if name == "qwen3":
        stock.q_norm.weight, stock.k_norm.weight = mx.random.uniform(0.5, 2, (2, 16))
    ours.load_weights(tree_flatten(stock.parameters()))
    window = options.get("window")
    return ours, stock, lambda x: stock(x, base.create_causal_mask(x.shape[1], window_size=window))


def assert_same_values_and_gradients(ours, our_call, stock, stock_call, x, others=(), tracing=None):
    """`our_call` takes x and the `others`, all traced by the function of MLX that is named."""
    weights = mx.random.normal(x.shape)
    inputs = {"x": x, "parameters": dict(tree_flatten(stock.parameters()))}

    def loss_of(layer, call):
        def loss(inputs, *others):
            layer.update(tree_unflatten(inputs["parameters"]))
            y = call(inputs["x"], *others)
            return (y * weights).sum(), y

        return loss

    (_, expected), wanted = mx.value_and_grad(loss_of(stock, stock_call))(inputs)
    loss = loss_of(ours, our_call)
    step = mx.value_and_grad(mx.checkpoint(loss) if tracing == "checkpoint" else loss)
    (_, y), found = (mx.compile(step) if tracing == "compile" else step)(inputs, *others)
    assert relative_rms(y, expected) < 1e-5
    found = dict(tree_flatten(found))
    for key, gradient in tree_flatten(wanted):
        assert relative_rms(found[key], gradient) < 1e-4, key


def alone(stock_call, x, mask, edges):
    """Each sequence's unmasked tokens by themselves, put back among zeros."""
    y = mx.zeros(x.shape)
    for b, (start, stop) in itertools.product(range(len(x)), itertools.pairwise(edges)):
        if kept := [t for t in range(start, stop) if mask[b][t]]:
            y[b, mx.array(kept)] = stock_call(x[b, mx.array(kept)][None])[0]
    return y


def padding(T):
    """Rows with padding on the left, padding on the right, holes, and no token at all."""
    steps = np.arange(T)
    return np.stack([steps >= 4, steps < T - 3, steps % 3 != 1, steps < 0])


@pytest.mark.parametrize("name", NAMES)
def test_a_padded_batch_equals_its_rows_alone(name):
    (ours, stock, stock_call), mask = pair(name), padding(12)
    x = mx.where(mx.array(mask)[..., None], mx.random.normal((4, 12, 32)), float("nan"))
    assert_same_values_and_gradients(
        *(ours, lambda x: ours(x, mx.array(mask))),
        *(stock, lambda x: alone(stock_call, x, mask, [0, 12]), x),
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("tracing", "has_holes"),
    [
        (None, False),
        ("checkpoint", True),
        full(None, True),
        full("compile", False),
        full("compile", True),
    ],
)
def test_packed_sequences_equal_each_alone(name, tracing, has_holes):
    (ours, stock, stock_call), edges = pair(name), [0, 1, 1, 9, 12]
    mask = padding(12)[2:3] if has_holes else np.ones((1, 12), bool)

    def our_call(x, edges, mask):
        return ours(x, mask if has_holes else None, cu_seqlens=edges)

    def expected(x):
        return alone(stock_call, x, mask, edges)

    x, others = mx.random.normal((1, 12, 32)), (mx.array(edges), mx.array(mask))
    assert_same_values_and_gradients(ours, our_call, stock, expected, x, others, tracing)


def test_the_bounded_decay_is_that_of_kimi_k3():
    stock = next(x for x in models.build("kimi_k3").modules() if "qkv_conv" in x)
    ours = mk.nn.KimiDeltaAttention(32, 2, head_dim=32, lower_bound=-5, eps=stock.o_norm.eps)
    weights = dict(tree_flatten(stock.parameters()))
    for joined in ("qkv_proj.weight", "qkv_conv.conv.weight"):
        parts = zip("qkv", mx.split(weights.pop(joined), 3), strict=True)
        weights |= {joined.replace("qkv", name): part for name, part in parts}
    weights["A_log"] = weights["A_log"].reshape(ours.A_log.shape)
    ours.load_weights(list(weights.items()))
    x = mx.random.normal((2, 12, 32))
    assert relative_rms(ours(x), stock(x)) < 1e-5


class Hybrid:
    def __init__(self):
        self.layers, _, self.stock_calls = zip(*map(pair, NAMES), strict=True)

    def make_cache(self, format="float16"):
        options = {"format": format, "page_size": 4}
        return [
            layer.make_cache(**options if isinstance(layer, mk.nn.Attention) else {})
            for layer in self.layers
        ]

    def __call__(self, x, cache, mask=None):
        for layer, own in zip(self.layers, cache, strict=True):
            x = x + layer(x, mask, own)
        return x

    def stock(self, x):
        for call in self.stock_calls:
            x = x + call(x)
        return x


@pytest.mark.parametrize(("format", "limit"), [("float16", 3e-4), full("int8", 1e-2)])
def test_a_hybrid_prefills_a_padded_batch_decodes_and_rolls_back(format, limit):
    model, mask, counts = Hybrid(), padding(12)[:3], [3, 0, 1]
    prompt, drafts, last = (mx.random.normal((3, T, 32)) for T in (12, 2, 1))
    kept = np.hstack([mask, [[False, False, True], [True, True, True], [True, False, True]]])
    kept[0, 11] = False  # the first row also takes back the last token of its prompt
    tokens = mx.concatenate([prompt, drafts, last], axis=1)
    expected = alone(model.stock, tokens, kept, [0, 15])[:, -1:]
    with mk.patch():
        cache = model.make_cache(format)
        model(prompt, cache, mx.array(mask))
        for t in range(2):
            model(drafts[:, t : t + 1], cache)
        for bad, message in [([1, 1], "counts has 2 entries"), (11, "rollback")]:
            with pytest.raises(ValueError, match=message):
                mk.lm.rollback(cache[::-1], bad)
        mk.lm.rollback(cache, counts)
        assert cache[-1].lengths == [7, 11, 9]
        assert relative_rms(model(last, cache) - last, expected - last) < limit


def test_paged_cache_gives_attention_its_format():
    layer, x = mk.nn.Attention(64, 2, rope=mk.Rope(), window=8), mx.random.normal((2, 20, 64))
    model = SimpleNamespace(make_cache=lambda: [layer.make_cache()])
    options = {"format": "int4", "page_size": 4, "group_size": 16}
    (ours,), wanted = mk.lm.paged_cache(model, **options), layer.make_cache(**options)
    assert mx.array_equal(layer(x, cache=ours), layer(x, cache=wanted))
    assert ours.nbytes == wanted.nbytes


def test_paged_cache_keeps_the_settings_of_a_model_that_it_is_not_given():
    layer, x = mk.nn.Attention(64, 2), mx.random.normal((2, 20, 64))
    own = {"format": "int8", "page_size": 16, "group_size": 16}
    model = SimpleNamespace(make_cache=lambda: [layer.make_cache(**own)])
    for given in ({}, {"format": "int4"}):
        (ours,), wanted = mk.lm.paged_cache(model, **given), layer.make_cache(**own | given)
        assert mx.array_equal(layer(x, cache=ours), layer(x, cache=wanted))
        assert ours.nbytes == wanted.nbytes


def test_paged_cache_refuses_at_once_a_format_that_does_not_fit_the_head():
    layer = mk.nn.Attention(48, 2)
    model = SimpleNamespace(make_cache=lambda: [layer.make_cache()])
    with pytest.raises(ValueError, match=r"divides head_dim=24\.$"):
        mk.lm.paged_cache(model, format="int4")


def test_an_attention_cache_is_copied_trimmed_and_filtered():
    (ours, _, stock_call), x = pair("llama"), mx.random.normal((2, 8, 32))
    cache = ours.make_cache(format="float16")
    assert (cache.trim(3), cache.empty()) == (0, True)
    with pytest.raises(ValueError, match=re.escape("counts is [1]; the cache holds [0]")):
        mk.lm.rollback([cache], 1)
    ours(x, cache=cache)
    mx.eval(cache.state)
    other = copy.deepcopy(cache)
    assert other.trim(3) == 3
    other.filter([1])
    assert relative_rms(ours(x[1:, 5:], cache=other), stock_call(x)[1:, 5:]) < 1e-3
    assert cache.lengths == [8, 8]


@pytest.mark.parametrize("name", ["kimi_linear", "llama"])
def test_mistakes_in_a_call(name, calls):
    ours, x, edges = pair(name)[0], mx.ones((1, 4, 32)), mx.array([0, 1, 4])
    foreign = pair("llama" if name == "kimi_linear" else "kimi_linear")[0].make_cache()
    for arguments, error, message in [
        ({"cu_seqlens": edges, "cache": ours.make_cache()}, ValueError, "cannot go with a cache"),
        ({"cu_seqlens": edges[:2]}, ValueError, "cu_seqlens ends at 1; expected T=4"),
        ({"cu_seqlens": edges, "x": mx.ones((2, 4, 32))}, ValueError, "packs one row"),
        ({"cu_seqlens": [0, 4]}, TypeError, "cu_seqlens is a list"),
        ({"mask": "causal"}, TypeError, "mask is a str"),
        ({"mask": mx.ones((4, 4), mx.bool_)}, ValueError, "mask has shape"),
        ({"mask": mx.ones((1, 4))}, TypeError, "mask has dtype float32"),
        ({"cache": foreign}, TypeError, "expected one from this layer's make_cache"),
    ]:
        with pytest.raises(error, match=rf"\[{type(ours).__name__}\] .*{message}"):
            ours(**{"x": x} | arguments)
    assert not calls


def test_mistakes_in_a_layer():
    for make, message in [
        (lambda: mk.nn.Attention(32, 4, num_kv_heads=3), "not a multiple of num_kv_heads=3"),
        (lambda: mk.nn.Attention(32, 4, window=0), "window is 0"),
        (lambda: mk.nn.Attention(32, 4, rope=mk.Rope(dims=16)), "rope turns 16 channels"),
        (lambda: mk.nn.Attention(32, 4).make_cache(format="int3"), "format is 'int3'"),
        (lambda: mk.nn.KimiDeltaAttention(32, 2, lower_bound=0.5), "lower_bound is 0.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
