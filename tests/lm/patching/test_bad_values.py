"""Under the patch, a NaN or a bad index never turns into a plausible result."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.sample_utils import make_sampler

import mlxkernels as mk
from tests.support import models

WORDS = 1100


@pytest.mark.parametrize("options", [{}, {"temp": 1.0}, {"temp": 1.0, "top_k": 5, "top_p": 0.9}])
def test_the_sampler_passes_over_no_nan(patch, options):
    """MLX's own draw gives the NaN's place, whose probability then tells what has happened."""
    logits = mx.random.normal((3, WORDS))
    logits[0, 1050], logits[1, 3], logits[2, 9] = np.nan, np.nan, 100.0
    assert make_sampler(**options)(logits).tolist() == [1050, 3, 9]


def test_a_target_past_the_vocabulary_gives_nan(patch):
    logits, targets = mx.random.normal((1, 4, WORDS)), mx.array([[WORDS, 2**30, -WORDS - 1, -1]])
    losses = nn.losses.cross_entropy(logits, targets)
    gradient = mx.grad(lambda x: nn.losses.cross_entropy(x, targets).sum())(logits)
    assert mx.isnan(losses).tolist() == [[True, True, True, False]]
    assert mx.isnan(gradient).all(axis=2).tolist() == [[True, True, True, False]]
    assert losses[0, 3].item() == pytest.approx(-nn.log_softmax(logits)[0, 3, -1].item(), 1e-5)


@pytest.mark.parametrize("shape", [(3,), (1, 3), (1, 1, 3)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_also_in_a_call_that_is_left_to_mlx(shape, smoothing):
    logits = mx.random.normal((*shape, WORDS))
    targets, good = (mx.array([WORDS, x, 5], mx.int64).reshape(shape) for x in (2**33, 0))

    def losses(logits, targets):
        return nn.losses.cross_entropy(logits, targets, label_smoothing=smoothing).flatten()

    expected = losses(logits, good % WORDS)[2].item()
    with mk.patch():
        found = losses(logits, targets)
        gradient = mx.grad(lambda x: losses(x, targets).sum())(logits)
    assert mx.isnan(found).tolist() == [True, True, False]
    assert mx.isnan(gradient).any(axis=-1).flatten().tolist() == [True, True, False]
    assert found[2].item() == pytest.approx(expected, 1e-5)


def test_a_batch_that_is_stepped_by_hand_draws_no_token_from_a_nan(patch):
    model = models.build("llama")
    model.lm_head.weight[3] = np.nan
    generator = BatchGenerator(model)
    generator.insert([[1, 2, 3]])
    with pytest.raises(FloatingPointError):
        assert not any(generator.next()[1] for _ in range(4))


@pytest.mark.parametrize("chosen", [[4], [1, 4, 3]])
def test_so_does_an_expert_that_is_not_there(chosen):
    layer, x = SwitchLinear(32, 16, 4), mx.random.normal((len(chosen), 1, 32))
    with mk.patch():
        y = layer(x, mx.array(chosen))
    assert mx.isnan(y).all(axis=(1, 2)).tolist() == [expert == 4 for expert in chosen]


def broken():
    """A token past 127 gives NaN."""
    model = models.build("llama")
    model.model.embed_tokens.weight[128:] = np.nan
    model.set_dtype(mx.bfloat16)
    return model


def batch(prompt, model):
    generator = BatchGenerator(model, max_tokens=1)
    generator.insert([[1, 2], prompt.tolist()])
    return generator.next_generated()


@pytest.mark.parametrize(
    "generate",
    [partial(generate_step, max_tokens=1), partial(mk.lm.speculate, max_tokens=1), batch],
    ids=["plain", "speculative", "batch"],
)
def test_no_token_is_drawn_from_nan(patch, generate):
    assert list(generate(mx.array([5, 6, 5]), broken()))
    with pytest.raises(FloatingPointError, match="logits hold a NaN"):
        list(generate(mx.array([5, 200, 5]), broken()))
