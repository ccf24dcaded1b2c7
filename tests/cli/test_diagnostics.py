"""`mlxkernels doctor`, `check` and `tune`. Times are made up here, and never measured."""

import json
import re

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta as stock

import mlxkernels as mk
from mlxkernels.bench import limits, variants
from mlxkernels.cli import check, main
from mlxkernels.core import hardware
from mlxkernels.lm.families.upstream import Library
from mlxkernels.ops.common import samples
from mlxkernels.ops.explain import call_of
from mlxkernels.runtime import autotune, dispatch, plans, registry, tuning
from mlxkernels.runtime.call import Call
from tests.support import arrays, executions, models
from tests.support.delta_cases import OP, make
from tests.support.gpu import forget_races
from tests.support.running import TEXT, assert_holds, filled

SIZES = {"Hk": 1, "Hv": 1, "Dk": 32, "Dv": 16}


@pytest.mark.libraries
def test_doctor(capsys, monkeypatch):
    monkeypatch.setattr(
        limits, "flops_per_second", lambda kind, side: 5e9 if kind == "mlx" else 1e11
    )
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"Threads: +\d+ in CPU kernels \(.+\), \d+ for compiling", output)
    assert f"mlx {mx.__version__}" in output
    assert "MLXKERNELS_AUTOTUNE=0" in output
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in output  # the command sets that itself
    place = r"(jax/native|metal/simdgroup): MLX arrays"
    assert re.search(place + r".*(\n {6}.*)+\bssd\b(?!\[decode)", output)


def test_check_on_plain_mlx(capsys, monkeypatch):
    monkeypatch.setattr(variants, "routes", lambda simulator: [variants.Route("mlx", "mlx")])
    assert main(["check"]) == 0
    assert "82 of 82 checks passed" in capsys.readouterr().out


@pytest.mark.skipif(mx.metal.is_available(), reason="MLX arrays go to Metal here")
def test_check_reaches_the_kernels_with_which_a_cpu_decodes(capsys, monkeypatch):
    ops = [registry.op(name) for name in ("delta_layer", "linear", "experts")]
    monkeypatch.setattr(registry, "OPS", ops)
    monkeypatch.setattr(variants, "routes", lambda simulator: [variants.Route("jax", "mlx")])
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    for title in (
        "delta_layer T=7",
        "linear bits=4 T=7",
        "linear B=1 T=1",
        "linear bits=4 B=1 T=1 8-bit inputs",
        "linear bits=8 B=1 T=2 8-bit inputs",
        "experts B=1 T=1 8-bit inputs",
    ):
        assert re.search(f"^ok +jax/native +{title} bfloat16 forward", output, re.M)
    assert re.search("^ok +jax/native +linear bits=4 B=1 T=1 float16 forward", output, re.M)
    assert re.search("^ok +jax +KVCache int4 attend T=1 ", output, re.M)
    # The kernel for one token takes four rows of a weight at once, and no remainder.
    assert all(sizes["N"] % 4 == 0 for sizes in ops[1].examples.small_sizes)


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


@pytest.mark.all_kernels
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
    assert f"{19 - len(failed)} of 19 checks passed" in output


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "path", lambda: tmp_path / "a folder" / "tuning.json")
    tuning.table.cache_clear()
    yield tuning.path()
    tuning.table.cache_clear()


@pytest.fixture
def tune(monkeypatch):
    """Runs the command on small sizes of the delta rule, and then forgets all that is not saved."""
    op = registry.op("gated_delta_update")
    for name, size in SIZES.items():
        monkeypatch.setitem(op.examples.real_sizes, name, size)

    def run(*flags):
        with monkeypatch.context() as changes:
            changes.setattr(registry, "OPS", [op, registry.op("attention")])
            assert main(["tune", "--rounds", "1", *map(str, flags)]) == 0
        plans.forget()
        forget_races()

    return run


def write(file, winners):
    """As release 0.1.0 did. Each kind of call has a variant, and whether stock was faster."""
    rows = {
        name: [{"tokens": 9, "variant": ours, "stock_is_faster": is_stock}]
        for name, (ours, is_stock) in winners.items()
    }
    file.parent.mkdir()
    file.write_text(json.dumps({"format": 1, "chip": hardware.mlx_chip(), "winners": rows}))


def variant_under_the_patch(**sizes):
    call = call_of(OP, **arrays.all_to("mlx", make(**sizes)))
    return dispatch.explain(call._replace(upstream=Library.LM)).variant


def variant(**sizes):
    return mk.explain(OP, **arrays.all_to("mlx", make(**sizes))).variant


@pytest.mark.filterwarnings("ignore::mlxkernels.FallbackWarning")
def test_tune_runs_the_race_of_first_use_and_no_later_call_does(mac, tune, monkeypatch, capsys):
    mac.seconds, mac.faults = {"simdgroup": 1e-3, "sequential": 2e-3}, {"nax": "wrong"}
    tune("--tokens", 40)
    assert "gated_delta_update bfloat16, T=40: metal/simdgroup" in capsys.readouterr().out
    mac.seconds = {"simdgroup": 2.0, "sequential": 1.0}  # beyond the time of a first use
    tune("--tokens", 40)
    monkeypatch.setattr(autotune, "_race", None)
    sample = samples.example(registry.op("gated_delta_update"), 1, 50, "bfloat16", SIZES)
    assert plans.find(Call(sample.op, sample.on("mlx"), sample.options)).variant == "sequential"


@pytest.mark.all_kernels
def test_tune_races_the_layers_of_a_model(mac, tune, tmp_path, monkeypatch, calls):
    mac.seconds = {"gated_delta_step": 1e-6, "": 1e-3}
    tune("--model", models.save("qwen3_5", tmp_path / "model"), "--tokens", 1, 8)
    monkeypatch.setattr(autotune, "_race", None)
    calls.clear()
    model = models.build("qwen3_5")
    with mk.patch():
        filled(model, TEXT[:5], TEXT[5:6])
    assert [call.variant for call in calls] == ["stock", "stock"]


def test_tune_names_a_model_that_does_not_load(mac, tmp_path, capsys):
    assert main(["tune", "--model", str(tmp_path)]) == 2
    assert f"mlx-lm does not load {tmp_path}" in capsys.readouterr().err


def test_a_race_passes_over_an_upstream_kernel_that_has_changed(mac, monkeypatch):
    monkeypatch.setattr(stock, "gated_delta_kernel", lambda: None)
    assert variant_under_the_patch(T=1, Dk=32) == "sequential"


@pytest.mark.skipif(mx.metal.is_available(), reason="on a Mac it times the Metal kernels")
def test_tune_on_a_cpu_has_nothing_to_do(tune, capsys):
    tune()
    assert "Nothing to tune" in capsys.readouterr().out


@pytest.mark.full
def test_a_file_hands_the_recurrence_of_a_patched_model_back_to_stock(mac, file, monkeypatch):
    write(file, {"metal gated_delta_update float32": ("sequential", True)})
    monkeypatch.setenv("MLXKERNELS_AUTOTUNE", "0")
    model = models.build("qwen3_5")
    with mk.patch():
        mac.launched.clear()
        cache = filled(model, TEXT[:50], TEXT[50:58])
        assert mac.launched.count("gated_delta_step") == 2  # rollback needs the last 16 apart
        mk.lm.rollback(cache, 12)
        assert_holds(model, cache, TEXT[:46])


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
    winners = {"jax": "xla", "metal": "simdgroup"}
    write(file, {f"{b} gated_delta_update float32": (v, False) for b, v in winners.items()})
    tuning.table.cache_clear()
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
    with executions.recording() as ran:
        given = arrays.all_to("mlx", make(T=9))
        mx.grad(lambda v: OP(**given | {"v": v})[0].sum())(given["v"])
    assert (ran[-1].direction, ran[-1].variant) == ("backward", "simdgroup")
