"""`mlxkernels doctor`, `check` and `tune`. Times are made up here, and never measured."""

import json
import re

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta as stock

import mlxkernels as mk
from mlxkernels import _samples, _tuning
from mlxkernels.bench import harness, limits, variants
from mlxkernels.cli import check, main
from tests import arrays, models
from tests.gated_delta.cases import OP, make
from tests.serving.running import TEXT, assert_holds, filled


def test_doctor(capsys, monkeypatch):
    monkeypatch.setattr(
        limits, "flops_per_second", lambda kind, side: 5e9 if kind == "mlx" else 1e11
    )
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"mlx {mx.__version__}" in output
    assert re.search(r"ssd, prefill +(jax/native|metal/simdgroup): MLX arrays", output)
    assert ("LD_PRELOAD=libopenblas" in output) == (mk.device.current().platform == "cpu")


def test_check_on_plain_mlx(capsys, monkeypatch):
    monkeypatch.setattr(variants, "backends", lambda simulator: {"mlx": "mlx"})
    assert main(["check"]) == 0
    assert "17 of 17 checks passed" in capsys.readouterr().out


@pytest.mark.full
def test_check(capsys):
    assert main(["check", "--simulator"]) == 0
    output = capsys.readouterr().out
    assert {"jax/xla", "mlx/ops", "metal-sim/nax"} < set(output.split())


@pytest.mark.parametrize("fault", [None, "wrong", "broken"])
def test_check_names_a_bad_kernel_and_fails(gpu, capsys, monkeypatch, fault):
    gpu.faults = {"conv1d_taps": fault} if fault else {}
    monkeypatch.setattr(check, "_SIZES", check._SIZES[-1:])
    monkeypatch.setattr(variants, "backends", lambda simulator: {"metal": "mlx"})
    assert main(["check"]) == bool(fault)
    failed = re.findall(
        r"^FAIL metal/spans +causal_conv1d \w+ (\w+)", output := capsys.readouterr().out, re.M
    )
    assert failed == ["backward"] * 2 * bool(fault)
    assert f"{10 - len(failed)} of 10 checks passed" in output


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(_tuning, "path", lambda: tmp_path / "a folder" / "tuning.json")
    _tuning.table.cache_clear()
    yield _tuning.path()
    _tuning.table.cache_clear()


def tune(monkeypatch, cost, *lengths):
    """On small sizes of the delta rule. `cost(variant, T)` stands for the clock."""
    sizes = {"Hk": 1, "Hv": 1, "Dk": 32, "Dv": 16}
    monkeypatch.setattr(_samples, "MAKERS", {"gated_delta_update": (_samples.gated_delta, sizes)})
    monkeypatch.setattr(harness, "_SETTLE_SECONDS", 0)
    measure = harness.measure

    def with_made_up_times(cases, rounds, progress):
        results = measure(cases, rounds, progress)
        for x in results:
            x.seconds = [cost(x.contender.name, x.case.tokens) for _ in x.seconds]
        return results

    monkeypatch.setattr(harness, "measure", with_made_up_times)
    assert main(["tune", "--rounds", "1", "--tokens", *map(str, lengths)]) == 0


def variant(**sizes):
    return mk.explain(OP, **arrays.all_to("mlx", make(**sizes))).variant


def test_tune_on_metal_steers_the_choice_and_the_patch(gpu, file, monkeypatch):
    launches, plain = [], stock.gated_delta_ops

    def kernel(q, k, v, g, beta, state=None, mask=None):
        launches.append(q.shape[1])
        return plain(q, k, v, g, beta, state, mask)

    monkeypatch.setattr(stock, "gated_delta_kernel", kernel)
    costs = {
        8: {"mlx-lm": 3, "nax": 1, "simdgroup": 2, "sequential": 4},
        40: {"mlx-lm": 1, "sequential": 2},
    }
    assert [variant(T=9), variant(T=50)] == ["sequential", "simdgroup"]
    tune(monkeypatch, lambda name, T: costs[T].get(name, 9), 8, 40)
    assert [variant(T=9), variant(T=50), variant(T=9, dtype="bfloat16")] == [
        "simdgroup",
        "sequential",
        "nax",
    ]

    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    model = models.build("qwen3_5")
    with mk.patch():
        launches.clear()
        cache = filled(model, TEXT[:50], TEXT[50:58])
        assert launches == [34, 16]
        mk.lm.rollback(cache, 12)
        assert_holds(model, cache, TEXT[:46])


@pytest.mark.skipif(mx.metal.is_available(), reason="on a Mac it times the Metal kernels")
def test_tune_on_a_cpu(file, monkeypatch):
    tune(monkeypatch, lambda name, T: 1 + ((name == "xla") == (T == 1)), 1, 32)
    assert [variant(T=1), variant(T=20)] == ["native", "xla"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: json.dumps(x)[:-9], "it is damaged"),
        (lambda x: "[]", "it is damaged"),
        (
            lambda x: json.dumps(
                x | {"winners": {"a": [{"tokens": 0, "variant": "", "stock_is_faster": True}]}}
            ),
            "it is damaged",
        ),
        (lambda x: json.dumps(x | {"format": 2}), "its format is 2, not 1"),
        (lambda x: json.dumps(x | {"chip": "Apple M9"}), "it was made on Apple M9"),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored(file, change, cause):
    expected = variant()
    _tuning.save(
        {
            f"{b} gated_delta_update float32": [_tuning.Winner(9, v, False)]
            for b, v in [("jax", "xla"), ("metal", "simdgroup")]
        }
    )
    assert variant() != expected
    file.write_text(change(json.loads(file.read_text())))
    _tuning.table.cache_clear()
    with pytest.warns(mk.FallbackWarning, match=f"Ignoring .*tuning.json: {cause}"):
        assert variant() == expected
