"""`mlxkernels demo`."""

import re

import numpy as np
import pytest
from mlx_lm.models import qwen3_5

from mlxkernels.cli import demo, main
from tests.support import models

pytestmark = pytest.mark.usefixtures("quick")


@pytest.mark.libraries
def test_demo(narrow, capsys):
    assert main(["demo", "--tokens", "24"]) == 0
    output = capsys.readouterr().out
    assert "RANDOM weights" in output
    assert re.search(r"Back end: +prefill (jax|metal)/", output)
    assert float(re.search(r"logits within (\S+)", output)[1]) < 3e-2
    assert output.count("speed-up") == 2


def test_demo_times_the_first_pass_of_neither_side(monkeypatch, capsys):
    """Here a side's first pass takes a minute, and every later one a second."""
    stock_call, warmed = qwen3_5.GatedDeltaNet.__call__, set()

    def run(model, tokens):
        side = "stock" if qwen3_5.GatedDeltaNet.__call__ is stock_call else "patched"
        seconds = 1.0 if side in warmed else 60.0
        warmed.add(side)
        return demo._Pass(np.ones((17, 2)), seconds, seconds)

    monkeypatch.setattr(demo, "_run", run)
    monkeypatch.setattr(demo, "_ROUNDS", 1)
    monkeypatch.setattr(demo, "_build", lambda: None)
    monkeypatch.setattr(demo, "_backends", lambda model, tokens: ("", ""))
    assert main(["demo"]) == 0
    assert warmed == {"stock", "patched"}
    assert capsys.readouterr().out.count("stock 1000.0 ms, patched 1000.0 ms") == 2


def test_demo_on_a_checkpoint_and_a_text(tmp_path, capsys):
    text = tmp_path / "a text.txt"
    text.write_text("Größe ändert nichts.\r\n" * 3, encoding="utf-8-sig")
    folder = models.save("qwen3_5", tmp_path / "a model")
    assert main(["demo", "--model", str(folder), "--text", str(text)]) == 0
    output = capsys.readouterr().out
    assert "RANDOM" not in output
    assert "68 tokens, then 4" in output
    assert "4 of 4 top tokens" in output


def test_demo_lets_a_checkpoint_talk(tmp_path, capsys):
    folder = models.save("qwen3_5", tmp_path / "a model")
    assert main(["demo", "--model", str(folder), "--prompt", "Why?"]) == 0
    answers = re.findall(
        r"(?s)(Patched|Stock): +(.+?)\n +\S+ tokens a second", capsys.readouterr().out
    )
    assert [title for title, _ in answers] == ["Patched", "Stock"]
    assert answers[0][1] == answers[1][1]
