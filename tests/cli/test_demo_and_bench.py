"""`mlxkernels demo` and `mlxkernels bench`. No test looks at how long anything took."""

import json
import platform
import re
import sys
from unittest import mock

import numpy as np
import pytest
from mlx_lm.models import qwen3_5
from rich.console import Console

import mlxkernels as mk
from mlxkernels.bench import (
    example,
    generation,
    harness,
    limits,
    llama_cpp,
    model_report,
    recurrences,
    report,
)
from mlxkernels.bench import model as model_suite
from mlxkernels.cli import demo, main
from mlxkernels.core import hardware
from mlxkernels.lm.dense import products
from mlxkernels.runtime import dispatch
from tests.support import models
from tests.support.oracle import relative_rms

SIZES = {
    "gated_delta_update": {"Hk": 1, "Hv": 2, "Dk": 32, "Dv": 16},
    "selective_scan": {"D": 12, "N": 5},
    "ssd": {"H": 4, "P": 8, "G": 2, "N": 16},
    "causal_conv1d": {"C": 37},
}
every_op = pytest.mark.parametrize("op", SIZES)


def bench(op, *options):
    sizes = [f"{name}={size}" for name, size in SIZES[op].items()]
    return main(["bench", op, *options, "--rounds", "2", "--size", *sizes])


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(harness, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(limits, "_TURNS", 100)
    monkeypatch.setattr(limits, "_MAX_COPY_BYTES", 2**20)
    rate = limits.flops_per_second
    monkeypatch.setattr(limits, "flops_per_second", lambda kind, side=0: rate(kind, 128))


@pytest.fixture
def narrow(monkeypatch):
    """Stock mlx-lm needs seconds for each token at the real width."""
    sizes = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 128}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_attention_heads": 2}
    experts = {
        "linear_num_value_heads": 4,
        "num_experts": 12,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    }
    monkeypatch.setattr(example, "REAL_SHAPE", example.REAL_SHAPE | sizes | heads)
    monkeypatch.setattr(example, "EXPERTS_SHAPE", example.EXPERTS_SHAPE | sizes | heads | experts)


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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--text", "{}/absent"], "cannot read"),
        (["demo", "--text", "{}/binary"], "is not UTF-8 text"),
        (["demo", "--text", "{}/short"], "the text has 2 tokens"),
        (["demo", "--model", "{}"], "cannot load the model"),
        (["demo", "--tokens", "100000"], "takes up to"),
        (["demo", "--prompt", "Why?"], "needs some words and a --model"),
        (["bench", "model", "--model", "{}"], "cannot load the model"),
        (["bench", "model", "--size", "layers=1000"], "4 to 64 layers"),
        (["bench", "ssd", "--model", "{}"], "model, speculation and serving"),
        (["bench", "--size", "Hk=4", "Hv=6"], "not a multiple"),
        (["bench", "ssd", "--size", "Hk=4"], "ssd take no 'Hk'"),
        (["bench", "rwkv"], "there is no suite 'rwkv'"),
        (["bench", "--tokens", "1000000000"], "GiB, and this machine has"),
        (["bench", "--tokens", "2", "--only", "ggml"], "no contender"),
        (["bench", "model", "--only", "ggml"], "part of a shape's name"),
        (["bench", "model", "--llama-bench", "absent"], "absent is no program"),
        (["bench", "ssd", "--llama-bench", "true"], "`bench model` alone"),
    ],
)
def test_mistakes_get_a_message(tmp_path, capsys, arguments, message):
    (tmp_path / "binary").write_bytes(b"\x80\x81")
    (tmp_path / "short").write_text("hi")
    assert main([argument.format(tmp_path) for argument in arguments]) == 2
    assert message in capsys.readouterr().err


@every_op
def test_bench_json(capsys, op):
    assert bench(op, "--tokens", "1", "20", "--json") == 0
    rows = json.loads(capsys.readouterr().out)[0]["results"]
    assert all(
        re.search("^$|No module|nax|only its prefill|no NVIDIA GPU", row["note"]) for row in rows
    )
    rows = {(row["tokens"], row["name"]): row for row in rows}
    for tokens in (1, 20):
        ours, peer = rows[tokens, "ours, MLX arrays"], rows[tokens, "mlx-lm"]
        assert ours["runs"] == 2
        assert ours["error"] < 1e-5
        assert ours["p20_ms"] <= ours["median_ms"] <= ours["p80_ms"]
        assert ours["speedup_over"]["mlx-lm"] == pytest.approx(
            peer["median_ms"] / ours["median_ms"]
        )


@every_op
def test_bench_backward(capsys, op):
    assert bench(op, "--backward", "--json", "--tokens", "20", "--only", "arrays", "mlx-lm") == 0
    rows = json.loads(capsys.readouterr().out)[0]["results"]
    assert [row["status"] for row in rows] == ["ok"] * 3


@every_op
def test_bench_checks_every_result_and_gradient(op):
    suite = recurrences.suites()[op]
    (case,) = suite.cases(harness.Settings(suite.sizes | SIZES[op], [20], "float32", True))
    runner = case.only(["MLX arrays"]).contenders[0].build()
    results = runner.read(runner.run())
    assert case.error_of(results) < 1e-5
    for wrong, x in enumerate(results):
        assert case.error_of([*results[:wrong], 1.1 * x, *results[wrong + 1 :]]) > 1e-3


@pytest.mark.all_kernels
def test_bench_model_on_a_mac(mac, tmp_path, monkeypatch, capsys):
    """Its GPU has no room for training."""
    mac.seconds = {"gated_delta_step": 1e-6, "": 1e-4}
    monkeypatch.setattr(platform, "mac_ver", lambda: ("26.2", ("", "", ""), "arm64"))
    monkeypatch.setattr(model_suite, "ProcessPoolExecutor", None)  # a second copy may not fit
    monkeypatch.setitem(model_suite._WARMING_STEPS, "gpu", 1)
    monkeypatch.setattr(generation, "_STEPS", 1)
    monkeypatch.setattr(generation, "lora_step", mock.Mock(side_effect=RuntimeError("no memory")))
    monkeypatch.setattr(generation, "wired", wired := mock.MagicMock())
    folder = models.save("qwen3_5", tmp_path / "model")
    options = ["--tokens", "12", "--rounds", "1", "--size", "steps=2", "context=16"]
    assert main(["bench", "model", "--model", str(folder), *options]) == 0
    output = capsys.readouterr().out
    assert wired.return_value.__enter__.called
    assert float(re.search(r"patched: its logits are within (\S+)", output)[1]) < 1e-4
    assert re.search(r"forward float32 \[1, 1, \d+\]: stock won \(step 100, stock 1\b", output)
    for words in ("(mlx on metal)", "macOS 26.2", "mlx-lm 0.", "no memory", "Decoding peaks at"):
        assert words in output
    assert "timed once" not in output


@pytest.mark.full
def test_bench_model_on_a_checkpoint(tmp_path, capsys):
    folder = models.save("qwen3_5", tmp_path / "a model")
    options = ["--tokens", "20", "--rounds", "1", "--size", "steps=2"]
    assert main(["bench", "model", "--model", str(folder), *options]) == 0
    output = capsys.readouterr().out
    assert float(re.search(r"patched: its logits are within (\S+)", output)[1]) < 1e-4
    for words in ("A LoRA step on every layer", "Decoding peaks at"):
        assert words in output


@pytest.mark.full
@pytest.mark.parametrize(
    ("shape", "quantized"), [("REAL_SHAPE", True), ("REAL_SHAPE", False), ("EXPERTS_SHAPE", True)]
)
def test_llama_cpp_gets_the_very_model(narrow, tmp_path, shape, quantized):
    library = pytest.importorskip("llama_cpp")
    model = example.of_shape(getattr(example, shape) | {"num_hidden_layers": 4}, quantized)
    llama_cpp.write_gguf(model, tmp_path / "model.gguf")
    peer = library.Llama(str(tmp_path / "model.gguf"), logits_all=True, verbose=False)
    peer.eval(prompt := list(b"Some words"))
    assert relative_rms(peer.scores[len(prompt) - 1], generation.last_logits(model, prompt)) < 5e-2


def llama_bench(folder, help_text):
    """Stands for a peer. It reads 1,000 tokens a second, and decodes 200 over the depth."""
    program = folder / "llama bench"
    program.write_text(
        f"""#!{sys.executable}
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "--help" in sys.argv:
    print({help_text!r})
    sys.exit()
assert open(flags["-m"], "rb").read(4) == b"GGUF"
speeds = [1000] if flags["-p"] == "20" else []
if {help_text!r} == "--run-time-repack":
    assert "-d" not in flags and flags["-rtr"] == "1"
    depth, steps = flags.get("-gp", "0,0").split(",")
else:
    assert "-gp" not in flags
    depth, steps = flags.get("-d"), flags["-n"]
if steps != "0":
    speeds.append(200 / int(depth))
print(json.dumps([{{"avg_ts": speed}} for speed in speeds]))
"""
    )
    program.chmod(0o755)
    return str(program)


@pytest.mark.parametrize("help_text", ["--n-depth", "--run-time-repack"])
def test_llama_bench_decodes_after_the_prompt(tmp_path, help_text):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    program = llama_bench(tmp_path, help_text)
    assert llama_cpp.speeds(program, tmp_path / "model.gguf", 20, 2) == (1000, 10)
    with pytest.raises(ValueError, match=r"(?s)llama bench failed.*No such file"):
        llama_cpp.speeds(program, tmp_path / "absent.gguf", 20, 2)


def test_the_table_has_shares_of_the_limit_and_the_lead_over_the_fastest_peer(capsys):
    speeds = {"patched": (60, 300, 30), "stock": (2, 3), "a": (50, 100, 10), "b": (40, 200, 15)}
    rows = [
        {"model": "", "name": name, "is_peer": len(name) == 1, "context": 8192}
        | dict(zip(["decode", "prefill", "long_decode"], figures, strict=False))
        for name, figures in (speeds | {"limit": (100, 1000, 40)}).items()
    ]
    model_report.show(rows, Console())
    output = " ".join(capsys.readouterr().out.split())
    assert "patched 60 60% 300 30% 30 75% stock 2 2% 3 0% peer 1 50 50%" in output
    assert "over stock 30x 100x patched over the fastest peer 1.2x 1.5x 2x" in output


@pytest.mark.parametrize("name", ["qwen3_5", "falcon_h1"])
def test_a_long_cache_repeats_the_prompts_keys(name):
    cache = generation.cache_of_length(models.build(name), [5, 6, 7], 300)
    parts = [part for layer in cache for part in getattr(layer, "caches", [layer])]
    (*_, last) = (part for part in parts if hasattr(part, "keys"))
    assert last.offset == 300
    np.testing.assert_array_equal(last.keys[:, :, :300], np.tile(last.keys[:, :, :3], (100, 1)))


@pytest.mark.full
def test_bench_model_asks_each_peer_for_both_depths(narrow, tmp_path, capsys):
    (tmp_path / "ik").mkdir()
    peers = [llama_bench(tmp_path, "--n-depth"), llama_bench(tmp_path / "ik", "--run-time-repack")]
    options = ["--json", "--only", "Qwen3.5, 4", "--tokens", "20", "--rounds", "1"]
    options += ["--size", "layers=4", "words=256", "steps=2", "context=400"]
    assert main(["bench", "model", *options, "--llama-bench", *peers]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)[0]["rows"]}
    assert [(rows[peer]["decode"], rows[peer]["long_decode"]) for peer in peers] == [(10, 0.5)] * 2
    assert {"decode", "prefill", "long_decode"} <= rows["patched"].keys() & rows["limit"].keys()


def test_a_program_that_is_no_llama_bench_is_named(tmp_path):
    (damaged := tmp_path / "damaged").write_bytes(b"\0")
    damaged.chmod(0o755)
    causes = {"true": "does not print", "false": "status 1", str(damaged): "cannot be run"}
    for program, cause in causes.items():
        with pytest.raises(ValueError, match=f"{program} .*{cause}"):
            llama_cpp.speeds(program, tmp_path / "model.gguf", 20, 2)


@pytest.mark.libraries
def test_bench_does_not_time_a_wrong_model(narrow, monkeypatch, capsys):
    product = products._product
    monkeypatch.setattr(products, "_product", lambda *arguments: 0 * product(*arguments))
    assert main(["bench", "model", "--json", "--size", "layers=4", "words=256"]) == 1
    rows = json.loads(capsys.readouterr().out)[0]["rows"]
    patched = [row for row in rows if row["name"] == "patched"]
    assert [(row["status"], "decode" in row) for row in patched] == [("wrong", False)] * 4


@pytest.mark.libraries
def test_bench_serving(tmp_path, capsys):
    folder = str(models.save("qwen3_5", tmp_path / "model"))
    options = ["--model", folder, "--rounds", "1", "--size", "system=100", "steps=6"]
    assert main(["bench", "serving", *options]) == 0
    shown = capsys.readouterr().out
    assert "after a restart" in shown
    assert "100% of the edits were equal" in shown


def test_bench_attention(capsys):
    sizes = ["--size", "H=4", "Hk=2", "D=64", "keys=128"]
    assert (
        main(["bench", "attention", "--tokens", "1", "20", "--rounds", "1", "--json", *sizes]) == 0
    )
    (summary,) = json.loads(capsys.readouterr().out)
    assert all(row["status"] == "ok" or "No module" in row["note"] for row in summary["results"])
    assert summary["facts"]["int4 bytes over bfloat16's"] <= 0.3


@pytest.mark.libraries
def test_bench_host(capsys):
    assert main(["bench", "host", "--rounds", "1", "--json"]) == 0
    (summary,) = json.loads(capsys.readouterr().out)
    rows = {row.pop("name"): row for row in summary["rows"]}
    assert {"Qwen3.5 layer", "Kimi Linear layer", "Mamba-2 layer"} < set(rows)
    for row in rows.values():
        assert set(row) == {"stock_us", "patched_us", "stock_launches", "patched_launches"}
        assert min(row.values()) > 0
    # Each delta layer has one launch besides its projections, and each Mamba-2 layer has two.
    projections = {"Qwen3.5": 5, "Qwen3-Next": 3, "OLMo Hybrid": 7, "Bailing": 7}
    projections |= {"Kimi Linear": 9, "Kimi K3": 7}
    for name, count in projections.items():
        assert rows[f"{name} layer"]["patched_launches"] == count + 1
    for name in ("Mamba-2", "Falcon-H1", "Granite", "Nemotron-H"):
        assert rows[f"{name} layer"]["patched_launches"] == 2 + 2
    whole = [row for name, row in rows.items() if name.startswith("Whole")]
    assert len(whole) == 3
    assert all(row["patched_launches"] <= 0.5 * row["stock_launches"] for row in whole)
    assert rows["quantized attention call"]["patched_launches"] == 2


@pytest.mark.full
def test_bench_training(capsys):
    sizes = "--size", "words=4096", "row=64", "examples=8"
    assert main(["bench", "training", "--tokens", "64", *sizes, "--rounds", "1", "--json"]) == 0
    (summary,) = json.loads(capsys.readouterr().out)
    assert len(summary["rows"]) == 11
    assert all(row["ours"] < 0.01 for row in summary["rows"] if row["unit"] == "error")


def test_bench_merge(capsys):
    assert (
        main(
            [
                "bench",
                "merge",
                "--rounds",
                "1",
                "--json",
                "--size",
                "hidden=16",
                "layers=1",
                "vocab=9",
            ]
        )
        == 0
    )
    rows = json.loads(capsys.readouterr().out)[0]["results"]
    assert all(row["status"] == "ok" or "No module" in row["note"] for row in rows)


@pytest.mark.parametrize(
    ("system", "answer", "chip", "caveat"),
    [
        ("Darwin", "0", "Apple M4", None),
        ("Darwin", "1", "Apple M4", "VIRTUAL GPU"),
        ("Darwin", "", "Apple Paravirtual device", "VIRTUAL GPU"),
        ("Linux", "flags : fpu avx2", "AMD EPYC", None),
        ("Linux", "flags : fpu hypervisor avx2", "AMD EPYC", "from a virtual machine."),
    ],
)
def test_bench_labels_a_virtual_machine(monkeypatch, capsys, system, answer, chip, caveat):
    """`answer` is what sysctl prints on a Mac, and what /proc/cpuinfo holds on Linux."""
    monkeypatch.setattr(hardware, "platform", mock.Mock(system=lambda: system))
    monkeypatch.setattr(hardware.subprocess, "run", lambda *_, **__: mock.Mock(stdout=answer))
    monkeypatch.setattr(hardware, "_CPU_INFO", mock.Mock(read_text=lambda: answer))
    gpu_or_cpu = mk.device.Device("mlx", "metal" if system == "Darwin" else "cpu", chip)
    monkeypatch.setattr(mk.device, "current", lambda of=None: gpu_or_cpu)
    monkeypatch.setattr(limits, "flops_per_second", lambda kind, side=0: 1e9)
    monkeypatch.setattr(report, "versions", dict)
    summary = report.summarise({}, [], {})
    report.show(summary, Console(soft_wrap=True))
    for text in (json.dumps(summary["machine"]), capsys.readouterr().out):
        assert caveat in text if caveat else "virtual" not in text


def test_bench_tables(capsys):
    options = ["--dtype", "bfloat16", "--only", "MLX", "mlx-lm"]
    assert bench("gated_delta_update", "--tokens", "8", "16", *options) == 0
    output = capsys.readouterr().out
    assert re.search(r"ours, MLX arrays: \S+x mlx-lm", output)
    assert "From T=8 to T=16" in output


@pytest.mark.parametrize("factor", [0.0, 1.001, np.nan])
def test_bench_does_not_time_a_wrong_result(monkeypatch, capsys, factor):
    run = dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda call: [x * factor for x in run(call)])
    assert bench("ssd", "--tokens", "8", "--only", "MLX arrays", "--json") == 1
    (row,) = json.loads(capsys.readouterr().out)[0]["results"]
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


def test_bench_speculation(tmp_path, capsys):
    folder = str(models.save("qwen3_5", tmp_path / "a model"))
    options = ["--model", folder, "--rounds", "1", "--size", "answer=12"]
    assert main(["bench", "speculation", *options]) == 0
    assert (
        len(re.findall(r"(copying|editing|free text) .*x +\d+% +yes", capsys.readouterr().out)) == 3
    )
