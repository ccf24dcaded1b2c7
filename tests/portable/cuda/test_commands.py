"""`check`, `bench` and `scripts/check-gpu`, as someone with an NVIDIA GPU would run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mlxkernels.bench import harness, limits, variants
from mlxkernels.cli import main


@pytest.mark.full
def test_check_runs_every_cuda_kernel_from_jax(jax_gpu, monkeypatch, capsys):
    kernels = variants.kernels
    monkeypatch.setattr(
        variants, "kernels", lambda *call: [x for x in kernels(*call) if x.platform]
    )
    monkeypatch.setattr(variants, "routes", lambda simulator: [variants.Route("jax", "jax")])
    status, output = main(["check"]), capsys.readouterr().out
    assert status == 0, re.findall("FAIL.*", output)
    passed = set(re.findall(r"ok +jax/(\w+) +(\w+) .*(forward|backward)", output))
    for direction in ("forward", "backward"):
        assert ("mma", "gated_delta_update", direction) in passed
        for op in ("gated_delta_update", "selective_scan", "ssd"):
            assert ("sequential", op, direction) in passed
        assert ("spans", "causal_conv1d", direction) in passed
    assert {("step", "delta_layer", "forward"), ("step", "mamba2_layer", "forward")} < passed
    assert {("rounds", "router", "forward"), ("rows", "experts", "forward")} < passed


@pytest.mark.all_kernels
@pytest.mark.parametrize("options", [["--tokens", "1", "40"], ["--tokens", "40", "--backward"]])
def test_bench_sets_the_kernels_beside_xla(jax_gpu, monkeypatch, capsys, options):
    monkeypatch.setattr(harness, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(limits, "flops_per_second", lambda kind, side=0: 1e9)
    command = "bench gated_delta_update --dtype bfloat16 --rounds 1 --json --only JAX XLA flash"
    assert main([*command.split(), *options, "--size", "Hk=1", "Hv=2", "Dk=32", "Dv=16"]) == 0
    rows = json.loads(capsys.readouterr().out)[0]["results"]
    assert {(row["name"], row["status"]) for row in rows} == {
        ("ours, JAX arrays, jitted", "ok"),
        ("ours, XLA alone", "ok"),
        ("flash-linear-attention", "skipped"),
    }
    assert "gated_delta/scan" in jax_gpu.titles


def test_the_script_says_so_if_there_is_no_gpu():
    script = Path(__file__).parents[3] / "scripts" / "check-gpu"
    variables = os.environ | {"PYTHON": sys.executable, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([script], env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert "JAX finds no NVIDIA GPU" in done.stderr
