"""`mlxkernels lm`, and mlx-lm's LoRA trainer on the patched models."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlxkernels as mk
from mlxkernels.cli import main
from tests.support import lora, models
from tests.support.oracle import relative_rms


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(
            name, mode, marks=[pytest.mark.full] * ((name, mode) != ("qwen3_5", "command"))
        )
        for name in ("qwen3_5", "kimi_linear", "jamba", "nemotron_h")
        for mode in ("command", "patched")
    ],
)
def test_lora_follows_the_stock_loss_curve(name, mode, tmp_path, calls):
    options = {"tokens": 33, "flags": ["--num-layers", -1]}  # all, so that each model learns
    stock = lora.train(tmp_path / "stock", name, "stock", **options).losses
    assert not calls
    patched = lora.train(tmp_path / "patched", name, mode, **options).losses
    assert any(call.direction == "backward" for call in calls)
    assert len(patched) == 30
    np.testing.assert_allclose(patched, stock, rtol=1e-5)
    assert np.mean(patched[-5:]) < np.mean(patched[:5]) - 0.3


@pytest.mark.parametrize("name", models.FAMILIES)
def test_parameter_gradients_equal_stock(name, calls):
    model, tokens = (
        models.build(name),
        mx.array([list(b"Gradients flow through the state as well.")]),
    )
    model.train()

    def gradients():
        def loss():
            return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

        return dict(tree_flatten(nn.value_and_grad(model, loss)()[1]))

    expected = gradients()
    with mk.patch():
        got = gradients()
    assert any(call.direction == "backward" for call in calls)
    assert name in models.UNFUSED or any("A_log" in k and x.any() for k, x in expected.items())
    for key, x in expected.items():
        if mx.abs(x).max() > 1e-7:  # a router with one choice has only rounding for a gradient
            assert relative_rms(got[key], x) < 1e-4, key


def test_any_subcommand_runs_patched(tmp_path, capsys, calls):
    folder = models.save("qwen3_5", tmp_path / "model")
    assert main(["lm", "generate", "--model", str(folder), "--prompt", "Hello", "-m", "3"]) == 0
    assert "Generation: 3 tokens" in capsys.readouterr().out
    assert calls
    assert main(["lm", "dance"]) == 2
    assert "mlx-lm has no 'dance'" in capsys.readouterr().err
