"""Runs mlx-lm's own LoRA command on a small model and real text, stock or patched.

`python -m tests.support.lora` compares time and memory, each run in a process of its own.
"""

import contextlib
import json
import pydoc_data.topics
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx_lm.cli
import mlx_lm.lora
from mlx_lm.tuner.callbacks import TrainingCallback

import mlxkernels as mk
from mlxkernels.cli import main
from tests.support import models, processes

RUNS = [("stock", 512, 30), ("patched", 512, 30), ("patched", 4096, 3)]
REAL_HEADS = {
    "qwen3_5": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "kimi_linear": {
        "linear_attn_config": models.CONFIGS["kimi_linear"]["linear_attn_config"]
        | {"num_heads": 4, "head_dim": 128}
    },
}


class Log(TrainingCallback):
    def __init__(self):
        self.losses, self.seconds = [], []

    def on_train_loss_report(self, report):
        self.losses.append(report["train_loss"])
        self.seconds.append(1 / report["iterations_per_second"])


def train(folder, name, mode, tokens, steps=30, flags=(), **changes):
    """`mode` is "stock", "patched" for `mk.patch()`, or "command" for `mlxkernels lm`.

    The rows are full, since stock would take a token of padding for a target.
    """
    folder.mkdir()
    text = " ".join(" ".join(sorted(pydoc_data.topics.topics.values())).split())
    text = text.encode("ascii", "ignore").decode()
    size = tokens - 1  # mlx-lm appends an end token
    rows = [json.dumps({"text": text[i * size : (i + 1) * size]}) for i in range(steps)]
    (folder / "train.jsonl").write_text("\n".join(rows))
    # At ten times this rate training is chaotic: stock parts from itself if the rate is nudged.
    arguments = [
        *("lora", "--train", "--model", models.save(name, folder / "model", **changes)),
        *("--data", folder, "--adapter-path", folder / "adapters", "--iters", steps),
        *("--batch-size", 1, "--num-layers", 2, "--learning-rate", 1e-4),
        *("--max-seq-length", tokens, "--steps-per-report", 1, *flags),
    ]
    arguments, log = list(map(str, arguments)), Log()
    with mock.patch.object(mlx_lm.lora, "get_reporting_callbacks", return_value=log):
        if mode == "command":
            assert main(["lm", *arguments]) == 0
        else:
            patch = mk.patch() if mode == "patched" else contextlib.nullcontext()
            with patch, mock.patch.object(sys, "argv", ["mlx_lm", *arguments]):
                mlx_lm.cli.main()
    return log


def report(name, mode, tokens, steps):
    with tempfile.TemporaryDirectory() as folder:
        log = train(Path(folder, "run"), name, mode, tokens, steps, **REAL_HEADS[name])
    print(
        f"\n{name}, {mode}, {tokens} tokens: "
        f"{statistics.median(log.seconds[1:]):.2f} s a step, first {log.seconds[0]:.0f} s, "
        f"{mk.device.peak_memory() / 2**20:.0f} MiB peak, "
        f"loss {log.losses[0]:.4f} to {log.losses[-1]:.4f} in {steps} steps"
    )


def report_deep(*flags):
    """A Qwen3.5 of 12 layers, all of them trained."""
    sizes = {"num_hidden_layers": 12, "full_attention_interval": 4, "hidden_size": 256}
    sizes |= {"intermediate_size": 768, **REAL_HEADS["qwen3_5"]}
    with tempfile.TemporaryDirectory() as folder:
        log = train(
            Path(folder, "run"), "qwen3_5", "patched", 512, 2, ["--num-layers", 12, *flags], **sizes
        )
    print(
        f"\n12 layers, flags {list(flags)}: {mx.get_peak_memory() / 2**20:.0f} MiB peak in MLX, "
        f"{mk.device.peak_memory() / 2**20:.0f} in the process, loss {log.losses[-1]:.4f}"
    )


if __name__ == "__main__":
    for flags in ([], ["--grad-checkpoint"]):
        output = processes.python(f"from tests import lora; lora.report_deep(*{flags})")
        print(output.splitlines()[-1], flush=True)
    for name in REAL_HEADS:
        for run in RUNS:
            output = processes.python(f"from tests import lora; lora.report({name!r}, *{run})")
            print(output.splitlines()[-1], flush=True)
