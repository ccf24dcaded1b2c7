"""Drafters whose guesses are right as often as a test wants, and plain decoding to compare with."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step

from mlxkernels.lm.speculation import drafters
from mlxkernels.lm.speculation.mtp_head import MtpHead
from tests.support import models


def plain(model, prompt, steps, **options):
    """The tokens, and their log-probabilities."""
    found = list(generate_step(mx.array(prompt), model, max_tokens=steps, **options))
    return [token for token, _ in found], np.array([x for _, x in found])


def assert_same(steps, expected, atol=1e-4):
    tokens, logprobs = expected
    assert [token for token, _, _ in steps] == tokens[: len(steps)]
    np.testing.assert_allclose(
        np.array([x for _, x, _ in steps]), logprobs[: len(steps)], atol=atol
    )


def know_the_answer(monkeypatch, drafter, answer_of, random, wrong=0.25):
    """The drafter does all its work, but proposes what `answer_of()` gives, with some mistakes."""
    propose = drafter.propose

    def proposing(self, count, vocabulary):
        if drafter is not drafters.Lookup:
            propose(self, count, vocabulary)
        right = (answer_of() + [0] * count)[:count]
        return [(token + (random.random() < wrong)) % vocabulary for token in right]

    monkeypatch.setattr(drafter, "propose", proposing)
    monkeypatch.setattr(drafter, "kinds", lambda self, most: [0] * most)


def random_head(model):
    mx.random.seed(1)
    head = MtpHead(model)
    for name, layer in head.named_modules():
        if "norm" in name:
            layer.weight = mx.random.uniform(0.5, 1.5, layer.weight.shape)
    head.eval()
    return head


def as_hugging_face(head, fused=False):
    found = {}
    for key, x in tree_flatten(head.parameters()):
        block, _, part = key.partition(".switch_mlp.")
        if not part:
            found[f"mtp.{key}"] = x - 1 if "norm" in key else x
        elif not fused:
            found |= {f"mtp.{block}.experts.{n}.{part}": expert for n, expert in enumerate(x)}
        else:
            own = head.layers[0].mlp.switch_mlp
            joined = mx.concatenate([own.gate_proj.weight, own.up_proj.weight], axis=1)
            found[f"mtp.{block}.experts.gate_up_proj"] = joined
            found[f"mtp.{block}.experts.down_proj"] = own.down_proj.weight
    return found


def save_with_head(folder):
    models.save("qwen3_5", folder)
    weights = as_hugging_face(random_head(models.build("qwen3_5")))
    mx.save_safetensors(folder / "mtp.safetensors", weights)
    return str(folder)
