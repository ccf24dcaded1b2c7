"""Under the patch, a NaN or a bad index never turns into a plausible result."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.sample_utils import make_sampler

import mlxkernels as mk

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


@pytest.mark.parametrize("chosen", [[4], [1, 4, 3]])
def test_so_does_an_expert_that_is_not_there(chosen):
    layer, x = SwitchLinear(32, 16, 4), mx.random.normal((len(chosen), 1, 32))
    with mk.patch():
        y = layer(x, mx.array(chosen))
    assert mx.isnan(y).all(axis=(1, 2)).tolist() == [expert == 4 for expert in chosen]
