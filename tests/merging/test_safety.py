"""Nothing is lost or skipped, whatever is wrong with the files or the machine."""

import codecs
import errno
import json
import os
import shutil
import signal
import types

import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels.cli import main
from mlxkernels.merging import folders, tensors
from tests.merging.adapters import assert_refused, logits, pair
from tests.support import processes
from tests.support.oracle import relative_rms

MODULE = "language_model.model.layers.0.mlp.up_proj"


@pytest.fixture
def files(tmp_path):
    base, adapter = pair(tmp_path, keys=["mlp.up_proj"])
    return types.SimpleNamespace(
        base=base, adapter=adapter, out=tmp_path / "the output", root=tmp_path
    )


def change_tensors(path, **changes):
    weights = mx.load(str(path))
    mx.eval(weights)
    mx.save_safetensors(str(path), {k: x for k, x in (weights | changes).items() if x is not None})


def as_peft(files, **options):
    a, b = mx.ones((4, 32)), mx.ones((32, 4))
    weights = {
        f"base_model.model.model.layers.0.mlp.up_proj.lora_{k}.weight": x
        for k, x in zip("AB", (a, b), strict=True)
    }
    mx.save_safetensors(str(files.adapter / "adapter_model.safetensors"), weights)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | options
    (files.adapter / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"x.lora_a": mx.ones((32, 4)), "x.lora_b": mx.ones((4, 32))},
            "x.weight has no match in the base",
        ),
        ({"stray": mx.ones(3)}, "stray is no part of a lora layer"),
        ({f"{MODULE}.lora_b": None}, "has lora_a; its config calls for lora_a, lora_b"),
        (
            {f"{MODULE}.lora_b": mx.ones((4, 33))},
            r"has shape \(33, 32\), and the base's has \(32, 32\)",
        ),
        ({f"{MODULE}.lora_b": mx.ones((5, 32))}, "do not fit each other"),
        ({f"{MODULE}.lora_b": mx.full((4, 32), np.nan)}, "up_proj.weight is not finite"),
        ({f"{MODULE}.lora_b": mx.ones((4, 32), mx.int32)}, "has dtype I32"),
    ],
)
def test_a_tensor_that_does_not_fit(files, changes, message):
    change_tensors(files.adapter / "adapters.safetensors", **changes)
    assert_refused(files, message)


def test_a_sum_that_overflows_float16(files):
    change_tensors(
        files.base / "model.safetensors", **{f"{MODULE}.weight": mx.ones((32, 32), mx.float16)}
    )
    as_peft(files, lora_alpha=1e6)
    assert_refused(files, "not finite in float16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"use_qalora": True}, "option use_qalora is unknown"),
        ({"layer_replication": [[0, 1]]}, "option layer_replication is unknown"),
        ({"use_next_years_trick": True}, "may change the mathematics"),
        ({"init_lora_weights": "pissa"}, "changes the base's weights"),
        ({"use_dora": True}, "its config calls for lora_A, lora_B, lora_magnitude_vector"),
        ({"r": 8}, "do not fit each other at rank 8"),
        ({"lora_alpha": "16"}, "lora_alpha is '16'; expected a number"),
        ({"use_rslora": "false"}, "use_rslora is 'false'; expected a bool"),
        ({"rank_pattern": {"(": 1}}, "a bad pattern"),
    ],
)
def test_an_option_that_cannot_be_honoured(files, options, message):
    as_peft(files, **options)
    assert_refused(files, message)


@pytest.mark.parametrize("file", ["a base/model.safetensors", "an adapter/adapters.safetensors"])
@pytest.mark.parametrize("size", [0, 20, -1])
def test_a_truncated_file(files, file, size):
    (files.root / file).write_bytes((files.root / file).read_bytes()[:size])
    assert_refused(files, "is truncated")


def test_a_pickle_is_never_read(files):
    (files.base / "model.safetensors").rename(files.base / "pytorch_model.bin")
    assert_refused(files, "Pickled weights are never read")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../an adapter/adapters.safetensors", "in its own folder"),
        ("{}/an adapter/adapters.safetensors", "in its own folder"),
        ("config.json", "expected a safetensors file"),
    ],
)
def test_a_bad_index(files, shard, message):
    index = {"weight_map": {"x": shard.format(files.root)}}
    (files.base / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(files, message)


def test_configs_as_people_save_them(files):
    expected = logits(files.base, files.adapter)
    for path in (
        files.base / "config.json",
        files.base / "tokenizer_config.json",
        files.adapter / "adapter_config.json",
    ):
        text = json.dumps(
            json.loads(path.read_text()) | {"comment": "größer"}, indent=4, ensure_ascii=False
        )
        path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    (files.base / "pytorch_model.bin").write_text("stale")
    (files.adapter / "chat_template.jinja").write_text("{{ messages }}")
    mk.merge_adapter(files.base, files.adapter, files.out)
    assert relative_rms(logits(files.out), expected) < 1e-5
    assert sorted(path.name for path in files.out.iterdir()) == [
        *(
            "chat_template.jinja",
            "config.json",
            "model.safetensors",
            "model.safetensors.index.json",
        ),
        *("tokenizer.json", "tokenizer_config.json"),
    ]


def test_no_input_or_stranger_s_folder_is_overwritten(files, capsys):
    out = files.out
    (files.root / "link").symlink_to(files.base)
    for path in (
        files.base,
        files.adapter,
        files.root,
        files.root / "link",
        files.base / "config.json",
    ):
        files.out = path
        assert_refused(files, "would overwrite the input", force=True)
    files.out = out
    out.mkdir()
    (out / "thesis.txt").write_text("years of work")
    assert_refused(files, "is no model folder", force=True)
    (out / "config.json").write_text("{}")
    command = ["merge", str(files.base), str(files.adapter), str(out)]
    assert main(command) == 2
    assert "Use --force" in capsys.readouterr().err
    assert main([*command, "--force"]) == 0
    assert not (out / "thesis.txt").exists()
    assert not list(files.root.glob(".*"))


def test_a_full_disk(files, monkeypatch):
    mk.merge_adapter(files.base, files.adapter, files.out)

    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tensors, "write", fail)
    assert_refused(files, "the disk is full", force=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=100))
    assert_refused(files, "the disk is too full", force=True)


def test_a_killed_merge_leaves_no_output_and_the_next_one_tidies(files):
    code = f"""
        import os, signal, sys
        import mlxkernels as mk
        from mlxkernels.merging import tensors
        sys.modules["torch"] = None
        tensors.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        mk.merge_adapter(*{[str(x) for x in (files.base, files.adapter, files.out)]})
    """
    with processes.start(code) as process:
        assert process.wait() == -signal.SIGKILL
    assert not files.out.exists()
    assert list(files.root.glob(".*/*.safetensors"))
    mk.merge_adapter(files.base, files.adapter, files.out)
    assert not list(files.root.glob(".*"))


def test_two_merges_cannot_share_an_output(files):
    with folders.staged(files.out, 0, force=False):
        assert_refused(files, "another merge is writing")
