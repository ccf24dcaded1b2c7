"""Which patched layers round their activations to 8 bits, and what that costs a whole model."""

import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

import mlxkernels as mk
from mlxkernels.bench import example
from tests.support import models, pretrained
from tests.support.oracle import relative_rms

pytestmark = pytest.mark.skipif(
    mx.metal.is_available() or mx.default_device() != mx.cpu,
    reason="on a GPU or a Mac, the patch leaves products to MLX",
)


def in_float32(module):
    wide = copy.deepcopy(module)
    wide.set_dtype(mx.float32)
    return wide


def errors(K=576, N=576, dtype=mx.bfloat16, is_training=False):
    """Those of the patched layer and of the stock one."""
    mx.random.seed(0)
    layer, x = nn.QuantizedLinear(K, N, bias=False), mx.random.normal((1, 2, K)).astype(dtype)
    layer.set_dtype(dtype)
    layer.train(is_training)
    expected, stock = in_float32(layer)(x.astype(mx.float32)), layer(x)
    with mk.patch():
        return [relative_rms(y.astype(mx.float32), expected) for y in (layer(x), stock)]


def test_a_wide_layer_stays_within_its_bound():
    assert errors()[0] < 0.008


@pytest.mark.parametrize(
    "changes", [{"N": 512}, {"K": 512}, {"dtype": mx.float16}, {"is_training": True}], ids=str
)
def test_any_other_layer_is_as_accurate_as_stock(changes):
    ours, stock = errors(**changes)
    assert ours < 1.1 * stock


def log_probabilities(model, tokens, step):
    cache, length = make_prompt_cache(model), tokens.shape[1]
    logits = [model(tokens[:, t : t + step], cache=cache) for t in range(0, length, step)]
    return nn.log_softmax(mx.concatenate(logits, axis=1).astype(mx.float32))


@pytest.mark.full
def test_a_pretrained_model_at_4_bits_is_about_as_close_to_float32_as_stock():
    try:
        model, tokens = pretrained.model_and_tokens()
    except OSError as error:
        pytest.skip(f"{pretrained.NAME} cannot be fetched: {error}")
    model.set_dtype(mx.bfloat16)
    nn.quantize(model)
    model.eval()
    wide, short = in_float32(model), mx.array(tokens[:512]).reshape(4, 128)

    def divergence(step):
        found = log_probabilities(model, short, step)
        return (mx.exp(exact) * (exact - found)).sum(axis=-1).mean().item()

    def perplexity(model):
        rows = mx.array(tokens[: 12 * 513]).reshape(12, 1, 513)
        logits = (model(x[:, :-1]).astype(mx.float32) for x in rows)
        losses = map(nn.losses.cross_entropy, logits, rows[..., 1:])
        return np.exp(np.mean([loss.mean().item() for loss in losses]))

    with mk.patch():  # float32 is held to 1e-5 elsewhere, and stock would take minutes
        exact = log_probabilities(wide, short, 128)
        ours = divergence(128), divergence(1)
        perplexities = perplexity(model), perplexity(wide)
    stock = divergence(128)
    print(f"\nKL: stock {stock:.5f}, patched {ours[0]:.5f}, and token by token {ours[1]:.5f}")
    print("Perplexity: patched {:.3f}, float32 {:.3f}".format(*perplexities))
    assert max(ours) <= 1.5 * stock
    assert perplexities[0] == pytest.approx(perplexities[1], rel=0.003)


MAMBA2 = {"num_heads": 32, "head_dim": 64, "state_size": 128, "n_groups": 1, "hidden_size": 1024}
MAMBA2 = models.BASE | models.CONFIGS["mamba2"] | MAMBA2 | {"model_type": "mamba2"}


@pytest.mark.full
@pytest.mark.parametrize("shape", [example.REAL_SHAPE, MAMBA2], ids=["delta", "mamba2"])
@pytest.mark.parametrize("words", [256, 3], ids=["varied", "repetitive"])
def test_no_error_builds_up_in_a_recurrent_state(shape, words):
    """Some heads forget next to nothing. Mamba-2's time steps come out of a wide layer."""
    model = example.of_shape(shape | {"num_hidden_layers": 4, "vocab_size": 256}, True)
    for part in model.modules():
        if "A_log" in part:
            part.A_log = mx.linspace(-10, -1, part.A_log.size)
    tokens = mx.random.randint(0, words, (8, 1, 512), key=mx.random.key(0))

    def states(model):
        cache = make_prompt_cache(model)
        for piece in tokens:
            model(piece, cache=cache)
            yield np.array(cache[2][1])

    with mk.patch():
        found = list(map(relative_rms, states(model), states(in_float32(model))))
    assert max(found) < 1.5 * found[0]
