"""The trainer under the patch, against one step of gradient descent on each example alone."""

import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner import datasets, trainer
from mlx_lm.utils import load, load_tokenizer

import mlxkernels as mk
from mlxkernels.cli import main
from mlxkernels.core import progress
from tests.support import lora, models, processes, vision
from tests.support.oracle import relative_rms

# The prompt for a new turn ends in a thinking block, which a finished turn lacks.
THINKING = vision.TEMPLATE.replace(
    "assistant\n{% endif", "assistant\n<think>\n\n</think>\n\n{% endif"
)
LONG, SHORT = "An answer that is long enough to have forty", "No"
CHATS = [("Why?", LONG), ("A question that fills most of its own row?", SHORT)]
CHATS += [("How?", "So and so"), ("When?", "Now"), ("Where?", "Here, or else there")]


def write_chats(folder, chats, name="train"):
    folder.mkdir(exist_ok=True)
    lines = [json.dumps({"prompt": question, "completion": answer}) for question, answer in chats]
    (folder / f"{name}.jsonl").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = models.save("llama", tmp_path_factory.mktemp("trainer") / "base", vocab_size=320)
    vision.save_tokenizer(folder)
    return folder


def arguments(base, folder, *flags):
    places = "--model", base, "--data", folder, "--adapter-path", folder / "adapter"
    plain = "--fine-tune-type", "full", "--num-layers", 1, "--optimizer", "sgd", "--mask-prompt"
    return list(map(str, ["lm", "lora", "--train", *places, *plain, "--learning-rate", 1, *flags]))


def saved(folder):
    return mx.load(str(folder / "adapter" / "adapters.safetensors"))


def check_one_update(base, folder, chats):
    """The loss is the mean over every token of every answer, and its end of turn."""
    model, tokenizer = load(str(base))

    def loss():
        losses = []
        for question, answer in chats:
            prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            tokens = mx.array([tokenizer.encode(f"{prompt}{answer}<|im_end|>\n")])
            each = nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
            losses.append(each[0, -len(answer) - 2 :])
        return mx.concatenate(losses).mean()

    before, gradients = model.parameters(), nn.value_and_grad(model, loss)()[1]
    before, gradients = (dict(tree_flatten(tree)) for tree in (before, gradients))
    assert saved(folder)
    for name, after in saved(folder).items():
        assert relative_rms(before[name] - after, gradients[name]) < 1e-3, name


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        (2, "--batch-size 2 --iters 1"),
        (2, "--batch-size 1 --iters 2 --grad-accumulation-steps 2"),
        (2, "--batch-size 1 --iters 2 --grad-accumulation-steps 2 --pack --max-seq-length 80"),
        (2, "--batch-size 1 --iters 2 --grad-accumulation-steps 3"),  # it never fills an update
        (5, "--batch-size 2 --iters 3 --grad-accumulation-steps 3"),  # one example is left over
    ],
)
def test_every_target_weighs_alike(base, tmp_path, count, flags):
    write_chats(tmp_path, CHATS[:count])
    assert main(arguments(base, tmp_path, *flags.split())) == 0
    check_one_update(base, tmp_path, CHATS[:count])


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("count", "flags"),
    [(2, "--iters 1"), (3, "--iters 2 --grad-accumulation-steps 2"), (1, "--iters 1 --pack")],
)
def test_so_it_does_over_two_processes(base, tmp_path, count, flags):
    write_chats(tmp_path, CHATS[:count])
    launcher = [Path(sysconfig.get_path("scripts"), "mlx.launch"), "-n", "2", "--backend", "ring"]
    launcher += ["--starting-port", str(processes.free_port()), "--", sys.executable]
    own = arguments(base, tmp_path, "--batch-size", 2, "--max-seq-length", 128, *flags.split())
    subprocess.run([*launcher, "-m", "mlxkernels", *own], check=True, timeout=600)
    check_one_update(base, tmp_path, CHATS[:count])


@pytest.mark.parametrize("flags", [[], ["--pack"]], ids=["padded", "packed"])
def test_an_example_without_a_target_is_left_out_and_counted(base, tmp_path, capsys, flags):
    write_chats(tmp_path, [("x" * 80, "Yes"), ("Why?", "So")])
    sizes = "--batch-size", 1, "--max-seq-length", 32, "--iters", 2, "--grad-accumulation-steps", 2
    assert main(arguments(base, tmp_path, *sizes, *flags)) == 0
    assert "Left out 1 of 2 training examples" in capsys.readouterr().err
    check_one_update(base, tmp_path, [("Why?", "So")])

    write_chats(tmp_path, [("x" * 80, "Yes")])
    assert main(arguments(base, tmp_path, *sizes, *flags)) == 2
    assert "no training example has a target in its first 32" in capsys.readouterr().err


@pytest.mark.parametrize("template", [vision.TEMPLATE, THINKING], ids=["plain", "thinking"])
@pytest.mark.parametrize("answer", [LONG[:30], "Four", "<b>", "A", "b"])
def test_every_token_of_an_answer_is_a_target(patch, base, template, answer):
    tokenizer = load_tokenizer(base, {"chat_template": template})
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": answer}]
    for dataset, record in [
        (datasets.ChatDataset([], tokenizer, mask_prompt=True), {"messages": turns}),
        (datasets.CompletionsDataset([], tokenizer, "q", "a", True), {"q": "Why?", "a": answer}),
    ]:
        tokens, start = dataset.process(record)
        assert tokenizer.decode(tokens[start:]) == f"{answer}<|im_end|>\n"


def test_a_run_that_diverges_stops_and_keeps_the_last_finite_adapter(base, tmp_path, capsys):
    write_chats(tmp_path, CHATS[:2])
    assert main(arguments(base, tmp_path, "--batch-size", 2, "--iters", 1)) == 0
    for iterations in (1, 3):
        flags = "--batch-size", 2, "--iters", iterations, "--learning-rate", "inf"
        assert main(arguments(base, tmp_path, *flags)) == 2
        assert "so training stops" in capsys.readouterr().err
        check_one_update(base, tmp_path, CHATS[:2])


def test_a_failed_run_leaves_an_earlier_adapters_settings_and_resuming_needs_them(
    base, tmp_path, capsys
):
    def train(*flags, **lora_parameters):
        if lora_parameters:
            settings = {"lora_parameters": lora_parameters | {"dropout": 0.0}}
            (tmp_path / "settings.yaml").write_text(json.dumps(settings))
            flags += "--config", tmp_path / "settings.yaml"
        flags += "--fine-tune-type", "lora", "--batch-size", 2, "--iters", 1
        return main(arguments(base, tmp_path, *flags)), capsys.readouterr().err

    write_chats(tmp_path, CHATS[:2])
    assert train(rank=8, scale=3.0)[0] == 0
    before = {file: file.read_bytes() for file in (tmp_path / "adapter").iterdir()}
    resume = "--resume-adapter-file", tmp_path / "adapter" / "adapters.safetensors"
    assert "so training stops" in train("--learning-rate", "inf", rank=4, scale=2.0)[1]
    assert "have no place in this run" in train(*resume, rank=4, scale=3.0)[1]
    assert "a scale of 3.0" in train(*resume)[1]
    assert before == {file: file.read_bytes() for file in (tmp_path / "adapter").iterdir()}
    assert train(*resume, rank=8, scale=3.0)[0] == 0


class Tokenized(list):
    def process(self, example):
        return example


@pytest.mark.parametrize("form", [tuple, list, lambda tokens: [np.array(tokens), 0]])
def test_it_takes_every_form_of_example_that_mlx_lm_does(patch, tmp_path, form):
    model, log, tokens = models.build("llama"), lora.Log(), [7, 8, 9, 10]
    expected = nn.losses.cross_entropy(model(mx.array([tokens[:-1]])), mx.array([tokens[1:]]))
    settings = trainer.TrainingArgs(1, 1, steps_per_eval=0, adapter_file=tmp_path / "a.safetensors")
    data = datasets.CacheDataset(Tokenized([form(tokens), form([])]))
    trainer.train(model, optimizers.SGD(0.0), data, args=settings, training_callback=log)
    np.testing.assert_allclose(log.losses, [expected.mean().item()], rtol=1e-5)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda model, loss, count: (loss, 0 * count), "counted no target"),
        (lambda model, loss, count: (loss if model.training else loss * np.nan, count), "is nan"),
    ],
)
def test_a_loss_of_ones_own_that_cannot_train_is_an_error(patch, tmp_path, changed, message):
    def loss(model, *batch):
        return changed(model, *trainer.default_loss(model, *batch))

    data, file = [([7, 8, 9], 1)], tmp_path / "a.safetensors"
    settings = trainer.TrainingArgs(1, 1, val_batches=-1, adapter_file=file)
    validation = data if message == "is nan" else None
    with pytest.raises((ValueError, FloatingPointError), match=message):
        trainer.train(models.build("llama"), optimizers.SGD(0.1), data, validation, settings, loss)
    assert not file.exists()


def test_typed_flags_are_obeyed_or_refused(base, tmp_path, capsys, monkeypatch):
    write_chats(tmp_path, CHATS[:2])
    schedule = {"lr_schedule": {"name": "cosine_decay", "arguments": [1e-5, 10]}}
    (tmp_path / "settings.yaml").write_text(json.dumps(schedule))
    monkeypatch.setattr(mx, "clear_cache", lambda: pytest.fail("the threshold was not passed on"))
    flags = "--batch-size", 2, "--iters", 1, "--clear-cache-threshold", "100GB"
    assert main(arguments(base, tmp_path, *flags, "--config", tmp_path / "settings.yaml")) == 0
    monkeypatch.undo()
    check_one_update(base, tmp_path, CHATS[:2])

    assert main(arguments(base, tmp_path, *flags, "--fine-tune-type", "lora")) == 0
    earlier = tmp_path / "adapter" / "adapters.safetensors"
    assert main(arguments(base, tmp_path, *flags, "--resume-adapter-file", earlier)) == 2
    assert "have no place in this run" in capsys.readouterr().err
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert config["fine_tune_type"] == "lora"


def test_the_reported_loss_is_a_mean_over_targets_and_the_first_comes_at_once(tmp_path, capsys):
    data = [(list(range(1, 42)), 1), ([7, 8, 9], 1)]
    model, log = models.build("llama"), lora.Log()
    each = [
        nn.losses.cross_entropy(model(mx.array([tokens[:-1]])), mx.array([tokens[1:]]))[0]
        for tokens, _ in data
    ]
    settings = trainer.TrainingArgs(1, 2, adapter_file=tmp_path / "a.safetensors")
    with mk.patch():
        trainer.train(model, optimizers.SGD(0.0), data, args=settings, training_callback=log)
    np.testing.assert_allclose(log.losses, [mx.concatenate(each).mean().item()], rtol=1e-5)
    printed = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert re.findall(r"(\d+) +[\d.]+ [▲▼]", printed) == ["1", "2"]


def test_a_log_hears_of_a_slow_step(base, tmp_path, capsys, monkeypatch):
    write_chats(tmp_path, CHATS[:2])
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.0)
    monkeypatch.setattr(progress, "_LOG_SECONDS", (0.001, 0.001))
    assert main(arguments(base, tmp_path, "--batch-size", 1, "--iters", 20)) == 0
    assert " of 20\n" in capsys.readouterr().err


@pytest.mark.libraries
def test_it_runs_no_compiler_and_needs_no_unicode_locale(base, tmp_path):
    """MLX keeps what it compiles in the temporary folder."""
    write_chats(tmp_path, [("Où?", "Là"), *CHATS])
    write_chats(tmp_path, CHATS, "valid")
    (scratch := tmp_path / "scratch").mkdir()
    flags = "--iters", 2, "--pack", "--fine-tune-type", "lora", "--learning-rate", 1e-4
    code = f"from mlxkernels.cli import main; assert not main({arguments(base, tmp_path, *flags)})"
    in_ascii = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    processes.python(code, TMPDIR=str(scratch), **in_ascii)
    assert saved(tmp_path)
    assert mx.metal.is_available() or not list(Path(scratch).rglob("*.so"))
