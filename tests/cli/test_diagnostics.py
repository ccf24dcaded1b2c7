"""`mlxkernels doctor`, `check` and `tune`. Times are made up here, and never measured."""

import inspect
import json
import re

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta as stock

import mlxkernels as mk
from mlxkernels.bench import limits, variants
from mlxkernels.cli import check, main
from mlxkernels.lm.families.upstream import Library
from mlxkernels.ops import table
from mlxkernels.ops.explain import call_of
from mlxkernels.runtime import autotune, dispatch, plans, registry, tuning
from tests.support import arrays, executions, models
from tests.support.delta_cases import OP, make
from tests.support.gpu import stock_kernels
from tests.support.running import TEXT, assert_holds, filled


def test_doctor(capsys, monkeypatch):
    monkeypatch.setattr(
        limits, "flops_per_second", lambda kind, side: 5e9 if kind == "mlx" else 1e11
    )
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"mlx {mx.__version__}" in output
    assert re.search(r"ssd, prefill +(jax/native|metal/simdgroup): MLX arrays", output)


def test_check_on_plain_mlx(capsys, monkeypatch):
    monkeypatch.setattr(variants, "routes", lambda simulator: [variants.Route("mlx", "mlx")])
    assert main(["check"]) == 0
    assert "49 of 49 checks passed" in capsys.readouterr().out


def test_check_fails_a_cache_that_stores_badly_even_where_products_are_rough(capsys, monkeypatch):
    stored = mk.KVCache.dequantize
    monkeypatch.setattr(mk.KVCache, "dequantize", lambda self: [1.015 * x for x in stored(self)])
    monkeypatch.setattr(check, "_limit", lambda route: 2e-2)
    monkeypatch.setattr(registry, "OPS", [])
    monkeypatch.setattr(variants, "routes", lambda simulator: [variants.Route("mlx", "mlx")])
    assert main(["check"]) == 1
    assert re.search(r"^FAIL mlx +KVCache int8 append", capsys.readouterr().out, re.M)


@pytest.mark.full
def test_check(capsys):
    assert main(["check", "--simulator"]) == 0
    output = capsys.readouterr().out
    assert {"jax/xla", "mlx/ops", "metal-sim/nax"} < set(output.split())


@pytest.mark.parametrize("fault", [None, "wrong", "broken"])
def test_check_names_a_bad_kernel_and_fails(gpu, capsys, monkeypatch, fault):
    gpu.faults = {"conv1d_taps": fault} if fault else {}
    monkeypatch.setattr(registry, "OPS", [registry.op("causal_conv1d")])
    monkeypatch.setattr(variants, "routes", lambda simulator: [variants.Route("metal", "mlx")])
    assert main(["check"]) == bool(fault)
    failed = re.findall(
        r"^FAIL metal/spans +causal_conv1d \w+ (\w+)", output := capsys.readouterr().out, re.M
    )
    assert failed == ["backward"] * 2 * bool(fault)
    assert f"{14 - len(failed)} of 14 checks passed" in output


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "path", lambda: tmp_path / "a folder" / "tuning.json")
    tuning.table.cache_clear()
    yield tuning.path()
    tuning.table.cache_clear()


def tune(monkeypatch, cost, *lengths):
    """On small sizes of the delta rule. `cost(variant, T)`, if given, stands for the clock."""
    op = registry.op("gated_delta_update")
    for name, size in {"Hk": 1, "Hv": 1, "Dk": 32, "Dv": 16}.items():
        monkeypatch.setitem(op.examples.real_sizes, name, size)
    monkeypatch.setattr(registry, "OPS", [op, registry.op("attention")])
    measure = autotune.measure

    def with_made_up_times(kernels, signature, *rest):
        times = measure(kernels, signature, *rest)
        assert list(times) == [kernel.variant for kernel in kernels]
        return {name: cost(name, signature.mean_length) for name in times} if cost else times

    with monkeypatch.context() as changes:
        changes.setattr(autotune, "measure", with_made_up_times)
        changes.setattr(autotune, "_SHORT_CALLS", 2)
        assert main(["tune", "--rounds", "1", "--tokens", *map(str, lengths)]) == 0


def variant_under_the_patch(**sizes):
    call = call_of(OP, **arrays.all_to("mlx", make(**sizes)))
    return dispatch.explain(call._replace(upstream=Library.LM)).variant


def variant(**sizes):
    return mk.explain(OP, **arrays.all_to("mlx", make(**sizes))).variant


launches = []


def stock_kernel(q, k, v, g, beta, state=None, mask=None):
    """Stands for mlx-lm's. The patch would take a closure for another library's wrapper."""
    launches.append(q.shape[1])
    return inspect.unwrap(stock.gated_delta_ops)(q, k, v, g, beta, state, mask)


@pytest.mark.full
def test_tune_on_metal_steers_the_choice_and_the_patch(gpu, file, monkeypatch):
    monkeypatch.setattr(stock, "gated_delta_kernel", stock_kernel)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    costs = {
        8: {"stock": 3, "nax": 1, "simdgroup": 2, "sequential": 4},
        40: {"stock": 1, "sequential": 2},
    }
    assert [variant(T=9), variant(T=50)] == ["sequential", "simdgroup"]
    tune(monkeypatch, lambda name, T: costs[T].get(name, 9), 8, 40)
    assert [variant(T=9), variant(T=50), variant(T=9, dtype="bfloat16")] == [
        "simdgroup",
        "sequential",
        "nax",
    ]

    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    for module, name, kernel in stock_kernels():
        monkeypatch.setattr(module, name, kernel)
    monkeypatch.setattr(registry, "OPS", table.OPS)
    model = models.build("qwen3_5")
    with mk.patch():
        launches.clear()
        cache = filled(model, TEXT[:50], TEXT[50:58])
        assert launches == [34]  # the last 16 tokens are nearer to 8, and rollback needs them apart
        mk.lm.rollback(cache, 12)
        assert_holds(model, cache, TEXT[:46])


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::mlxkernels.FallbackWarning")
def test_tune_runs_the_race_of_first_use_and_no_later_call_does(mac, file, monkeypatch):
    mac.seconds = {"gated_delta_step": 1e-4, "simdgroup": 1e-3, "sequential": 2e-3}
    mac.faults = {"nax": "wrong"}
    tune(monkeypatch, None, 8)
    assert json.loads(file.read_text())["winners"]["metal gated_delta_update 16-bit"] == [
        {"tokens": 8, "variant": "simdgroup", "stock_is_faster": True}
    ]
    monkeypatch.setattr(autotune, "measure", None)
    assert [variant(T=3), variant_under_the_patch(T=3, Dk=32)] == ["simdgroup", "stock"]


@pytest.mark.full
def test_tune_passes_over_an_upstream_kernel_that_has_changed(mac, file, monkeypatch):
    monkeypatch.setattr(stock, "gated_delta_kernel", lambda: None)
    op = registry.op("gated_delta_update")
    for name, size in {"Hk": 1, "Hv": 1, "Dk": 32, "Dv": 16}.items():
        monkeypatch.setitem(op.examples.real_sizes, name, size)
    monkeypatch.setattr(registry, "OPS", [op])
    assert main(["tune", "--rounds", "1", "--tokens", "1"]) == 0
    assert variant_under_the_patch(T=1, Dk=32) == "sequential"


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
    tuning.save(
        {
            f"{b} gated_delta_update float32": [tuning.Winner(9, (v,))]
            for b, v in [("jax", "xla"), ("metal", "simdgroup")]
        }
    )
    plans.forget()
    assert variant() != expected
    file.write_text(change(json.loads(file.read_text())))
    tuning.table.cache_clear()
    plans.forget()
    with pytest.warns(mk.FallbackWarning, match=f"Ignoring .*tuning.json: {cause}"):
        assert variant() == expected


def test_a_file_in_the_first_released_format_is_followed(mac, file):
    """The text is as release 0.1.0 wrote it."""
    text = """{"format": 1, "chip": "%s", "winners": {
      "metal gated_delta_update float32": [
        {"tokens": 1, "variant": "sequential", "stock_is_faster": true},
        {"tokens": 8, "variant": "simdgroup", "stock_is_faster": false}],
      "metal gated_delta_update 16-bit per-key": [
        {"tokens": 8, "variant": "nax", "stock_is_faster": false}],
      "metal gated_delta_update float32 backward": [
        {"tokens": 8, "variant": "simdgroup", "stock_is_faster": false}]}}"""
    file.parent.mkdir()
    file.write_text(text % mk.device.current("mlx").name)
    assert [variant(T=1), variant(T=9)] == ["sequential", "simdgroup"]
    assert [variant_under_the_patch(T=T, Dk=32) for T in (1, 9)] == ["stock", "simdgroup"]
    assert variant(T=9, dtype="bfloat16", per_key=True) == "nax"
    tuning.save(tuning.table())
    assert json.loads(file.read_text()) == json.loads(text % mk.device.current("mlx").name)
    with executions.recording() as ran:
        given = arrays.all_to("mlx", make(T=9))
        mx.grad(lambda v: OP(**given | {"v": v})[0].sum())(given["v"])
    assert (ran[-1].direction, ran[-1].variant) == ("backward", "simdgroup")
