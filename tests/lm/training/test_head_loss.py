"""The trainer's loss under the patch, against stock's."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner import trainer
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.tuner.trainer import default_loss

import mlxkernels as mk
from mlxkernels.lm.training import head_loss
from tests.support import models
from tests.support.oracle import relative_rms

BATCH = mx.array([list(b"One row is long enough."), [*b"One is short.", *[0] * 10]])
LENGTHS = mx.array([[4, 23], [0, 13]])


def quantized(model):
    nn.quantize(model, 32, 4, class_predicate=lambda path, _: path.endswith("lm_head"))
    return model


def with_head(model, head):
    model.lm_head = head(model.lm_head)
    return model


class ScalesInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lm_head = nn.Embedding(256, 32), nn.Linear(32, 256, bias=False)

    def __call__(self, tokens):
        logits = self.lm_head(self.embedding(tokens))
        logits *= 3
        return logits


CASES = {
    "a head of its own": (lambda: models.build("llama"), True),
    "tied": (lambda: models.build("qwen3_5", tie_word_embeddings=True), True),
    "quantized": (lambda: quantized(models.build("llama")), True),
    "capped logits": (lambda: models.build("gemma2"), False),
    "divided logits": (lambda: models.build("granitemoehybrid", logits_scaling=2.0), False),
    "scaled in place": (ScalesInPlace, False),
    "a bias": (lambda: with_head(models.build("llama"), lambda _: nn.Linear(32, 256)), False),
    "an adapter": (lambda: with_head(models.build("llama"), LoRALinear.from_base), False),
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_stocks_and_holds_no_logits_where_the_head_is_a_plain_product(case, monkeypatch):
    build, is_plain = CASES[case]
    model, used, ours = build().train(), [], head_loss.linear_cross_entropy
    monkeypatch.setattr(
        head_loss, "linear_cross_entropy", lambda *a, **k: used.append(1) or ours(*a, **k)
    )
    classes, step = list(map(type, model.modules())), nn.value_and_grad(model, default_loss)
    # Stock takes the second number for the last target's position, though it is given the length.
    (loss, count), expected = step(model, BATCH, LENGTHS - mx.array([0, 1]))
    with mk.patch():
        (got_loss, got_count), got = step(model, BATCH, LENGTHS)
    assert bool(used) == is_plain
    assert list(map(type, model.modules())) == classes
    assert (got_loss.item(), got_count.item()) == (pytest.approx(loss.item(), 1e-5), count.item())
    for (key, x), (_, y) in zip(tree_flatten(expected), tree_flatten(got), strict=True):
        if mx.abs(x).max() > 1e-7:
            assert relative_rms(y, x) < 1e-4, key


@pytest.mark.parametrize(
    "transform", [lambda step, **state: step, mx.compile], ids=["eager", "compiled"]
)
def test_a_checkpointed_block_has_the_gradient_of_the_masks_that_it_drew(patch, transform):
    class Block(nn.Module):
        def __call__(self, x):
            return nn.Dropout(0.5)(x), nn.Dropout(0.5)(x)

    def outputs_and_gradient(x):
        outputs, (gradient,) = mx.vjp(block, [x], [x, 3 * x])
        return *outputs, gradient

    trainer.grad_checkpoint(block := Block())
    step = transform(outputs_and_gradient, inputs=mx.random.state, outputs=mx.random.state)
    first, second, gradient = step(mx.ones(100))
    assert gradient.tolist() == (first + 3 * second).tolist()
    assert first.tolist() not in (second.tolist(), step(mx.ones(100))[0].tolist())
