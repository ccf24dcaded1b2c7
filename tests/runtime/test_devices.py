"""Several devices and several processes, all on this machine's CPU and on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

from mlxkernels.cli import main
from tests.support import models, processes
from tests.support.oracle import relative_rms

ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}
RANK = """
import mlx.core as mx
from mlxkernels.cli import main
main()
print(f"one of {mx.distributed.init().size()} ranks")
"""


@pytest.mark.parametrize("native", ["1", pytest.param("0", marks=pytest.mark.full)])
def test_shard_map_over_batch_and_heads(native):
    code = "from tests.runtime import sharded; sharded.main()"
    output = processes.python(code, **ON_THE_CPU, JAX_NUM_CPU_DEVICES="4", MLXKERNELS_NATIVE=native)
    assert output == "1 processes, 4 local devices"


@pytest.mark.full
def test_explicitly_sharded_arrays():
    code = "from tests.runtime import sharded; sharded.explicit()"
    assert processes.python(code, **ON_THE_CPU, JAX_NUM_CPU_DEVICES="4") == "sharded alike"


@pytest.mark.full
def test_the_same_across_two_processes():
    port = processes.free_port()
    # JAX starts first, since importing the tests would open its devices.
    code = """
        import jax
        address = "127.0.0.1:{}"
        jax.distributed.initialize(address, 2, {}, coordinator_bind_address=address)
        from tests.runtime import sharded
        sharded.main()
    """
    ranks = [
        processes.start(code.format(port, rank), **ON_THE_CPU, JAX_NUM_CPU_DEVICES="2")
        for rank in (0, 1)
    ]
    try:
        assert all(processes.finish(x).endswith("2 processes, 2 local devices") for x in ranks)
    finally:
        for process in ranks:
            process.kill()


@pytest.mark.full
def test_data_parallel_training_matches_one_rank(tmp_path):
    """Rows of one length, since mlx-lm averages over ranks and not over tokens."""
    rows = [json.dumps({"text": f"Row {i} of the text, and so on."}) for i in range(8)]
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    options = [
        "--model",
        models.save("qwen3_5", tmp_path / "model"),
        "--data",
        tmp_path,
        "--iters",
        4,
    ]
    options += ["--batch-size", 8, "--num-layers", 2, "--learning-rate", 1e-3, "--optimizer", "sgd"]
    command = ["lm", "lora", "--train", *map(str, options), "--adapter-path"]
    assert main([*command, str(tmp_path / "one")]) == 0
    launch = [
        Path(sys.executable).with_name("mlx.launch"),
        "-n",
        "2",
        "--backend",
        "ring",
        "--hosts",
        "127.0.0.1",
    ]
    launch += [
        "--starting-port",
        str(processes.free_port()),
        "--",
        sys.executable,
        tmp_path / "rank.py",
    ]
    (tmp_path / "rank.py").write_text(RANK)
    done = subprocess.run(
        [*launch, *command, tmp_path / "two"],
        capture_output=True,
        text=True,
        timeout=300,
        stdin=subprocess.DEVNULL,
    )
    assert done.stdout.count("one of 2 ranks") == 2, done.stdout + done.stderr
    one, two = (mx.load(str(tmp_path / name / "adapters.safetensors")) for name in ("one", "two"))
    assert any(
        x.any() for name, x in one.items() if "linear_attn" in name and name.endswith("lora_b")
    )
    for name, x in one.items():
        assert relative_rms(two[name], x) < 1e-3, name
