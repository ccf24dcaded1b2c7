"""`mlxkernels demo` and `mlxkernels bench`. No test looks at how long anything took."""

import json
import re

import numpy as np
import pytest

from mlxkernels.bench import gated_delta, harness, limits
from mlxkernels.cli import main
from tests import models

SMALL = ["--heads", "1", "2", "--head-size", "32", "16", "--rounds", "2"]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(harness, "_SETTLE_SECONDS", 0)
    rate = limits.flops_per_second
    monkeypatch.setattr(limits, "flops_per_second", lambda kind, side=0: rate(kind, 128))


def test_demo(capsys):
    assert main(["demo", "--tokens", "24"]) == 0
    output = capsys.readouterr().out
    assert "RANDOM weights" in output
    assert re.search(r"Back end: +prefill (jax|metal)/", output)
    assert float(re.search(r"logits within (\S+)", output)[1]) < 1e-4
    assert output.count("speed-up") == 2


def test_demo_on_a_checkpoint_and_a_text(tmp_path, capsys):
    text = tmp_path / "a text.txt"
    text.write_text("Größe ändert nichts.\r\n" * 3, encoding="utf-8-sig")
    folder = models.save("qwen3_5", tmp_path / "a model")
    assert main(["demo", "--model", str(folder), "--text", str(text)]) == 0
    output = capsys.readouterr().out
    assert "RANDOM" not in output
    assert "56 tokens, then 16" in output
    assert "17 of 17 top tokens" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--text", "{}/absent"], "cannot read"),
        (["demo", "--text", "{}/binary"], "is not UTF-8 text"),
        (["demo", "--text", "{}/short"], "the text has 2 tokens"),
        (["demo", "--model", "{}"], "cannot load the model"),
        (["demo", "--tokens", "100000"], "takes up to"),
        (["bench", "--heads", "4", "6"], "not a multiple"),
        (["bench", "--tokens", "1000000000"], "GiB, and this machine has"),
        (["bench", "--tokens", "2", "--only", "ggml"], "no contender"),
    ],
)
def test_mistakes_get_a_message(tmp_path, capsys, arguments, message):
    (tmp_path / "binary").write_bytes(b"\x80\x81")
    (tmp_path / "short").write_text("hi")
    assert main([argument.format(tmp_path) for argument in arguments]) == 2
    assert message in capsys.readouterr().err


def test_bench_json(capsys):
    assert main(["bench", "--tokens", "1", "40", "--json", *SMALL]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert all(
        row["status"] == "ok" or "No module" in row["note"] or "nax" in row["note"] for row in rows
    )
    rows = {(row["tokens"], row["name"]): row for row in rows}
    for tokens in (1, 40):
        ours, peer = rows[tokens, "ours, MLX arrays"], rows[tokens, "mx.fast"]
        assert ours["runs"] == 2
        assert ours["error"] < 1e-5
        assert ours["p20_ms"] <= ours["median_ms"] <= ours["p80_ms"]
        assert ours["speedup_over"]["mx.fast"] == pytest.approx(
            peer["median_ms"] / ours["median_ms"]
        )


def test_bench_backward(capsys):
    options = ["--tokens", "20", "--only", "arrays", "mx.fast", "transformers"]
    assert main(["bench", "--backward", "--json", *options, *SMALL]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [row["status"] for row in rows[:3]] == ["ok"] * 3
    assert rows[3]["status"] == "ok" or "No module" in rows[3]["note"]


@pytest.mark.parametrize("wrong", range(2, 8))
def test_bench_checks_every_gradient(wrong):
    shape = gated_delta.Shape(1, 1, 2, 32, 16, "float32", per_key=False, backward=True)
    case = gated_delta.case(shape, 20, ["MLX arrays"])
    runner = case.contenders[0].build()
    results = runner.read(runner.run())
    assert case.error_of(results) < 1e-5
    results[wrong] = results[wrong] * 1.1
    assert case.error_of(results) > 1e-3


def test_bench_tables(capsys):
    options = ["--per-key", "--dtype", "bfloat16", "--only", "MLX", "mlx-lm"]
    assert main(["bench", "--tokens", "8", "16", *options, *SMALL]) == 0
    output = capsys.readouterr().out
    assert re.search(r"ours, MLX arrays: \S+x mlx-lm", output)
    assert "From T=8 to T=16" in output


@pytest.mark.parametrize("factor", [0.0, 1.001, np.nan])
def test_bench_does_not_time_a_wrong_result(monkeypatch, capsys, factor):
    op = gated_delta.gated_delta_update
    monkeypatch.setattr(gated_delta, "explain", lambda *arguments, **options: None)
    monkeypatch.setattr(gated_delta, "gated_delta_update", lambda *a: [x * factor for x in op(*a)])
    assert main(["bench", "--tokens", "8", "--only", "MLX arrays", "--json", *SMALL]) == 1
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert row["status"] == "wrong"
    assert "median_ms" not in row


def test_bench_interleaves_contenders():
    order = []

    def contender(name):
        runner = harness.Runner(lambda: order.append(name), lambda results: [])
        return harness.Contender(name, False, None, lambda: runner, 1.0)

    case = harness.Case("T=1", 1, 1, 1, 1, 1, lambda results: 0.0, [contender("a"), contender("b")])
    harness.measure([case], 3, lambda text, done: None)
    assert "".join(order[-6:]) == "ababab"
