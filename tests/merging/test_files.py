"""What becomes of each file: shards, the output's folder, and models on the hub."""

import errno
import fnmatch
import json
import os
import shutil
import sys
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mlxkernels as mk
from mlxkernels.cli import main
from mlxkernels.core import progress
from mlxkernels.merging import folders
from tests.merging.adapters import assert_refused, edit_json
from tests.merging.one_weight import INDEX, WEIGHT, assert_merged, merge, save_base, save_files


@pytest.fixture
def files(tmp_path):
    return save_files(tmp_path)


def write_index(files, weight_map):
    (files.base / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def test_every_file_is_merged_copied_or_named(files):
    copied = ["mtp.safetensors", "model-mtp.safetensors", "LICENSE", "modeling.py"]
    named = ["pytorch_model.bin", "consolidated.safetensors", "backup.safetensors", ".cache"]
    named.append("model.fp16.safetensors")
    for name in copied + named:
        tensor = WEIGHT if name in ("backup.safetensors", "model.fp16.safetensors") else name
        save_file({tensor: np.zeros(2, np.float32)}, files.base / name)
    (files.base / "original").mkdir()
    (files.base / "dangling").symlink_to("nowhere")
    write_index(files, {WEIGHT: "model.safetensors"})
    report = merge(files)
    for name in copied:
        assert (files.out / name).read_bytes() == (files.base / name).read_bytes()
    for name in [*named, "original", "dangling"]:
        assert name in report
        assert not (files.out / name).exists()


@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00001.safetensors"])
def test_an_index_of_absent_shards_is_passed_over(files, name):
    (files.base / "model.safetensors").rename(files.base / name)
    shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    write_index(files, dict(zip([WEIGHT, "gone"], shards, strict=True)))
    assert "no shard holds, such as gone" in merge(files)


@pytest.mark.parametrize("has_index", [False, True])
def test_half_a_download_is_refused(files, has_index):
    first, second = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
    (files.base / "model.safetensors").rename(files.base / first)
    if has_index:
        write_index(files, {WEIGHT: first, "other": second})
    assert_refused(files, f"{second} is missing")


def test_another_library_s_quantized_tensors_are_copied_but_not_changed(files):
    scheme, packed = {"quant_method": "gptq"}, {"x.qweight": np.arange(4, dtype=np.int32)}
    edit_json(files.base / "config.json", quantization_config=scheme)
    weights = load_file(files.base / "model.safetensors")
    save_file(packed, files.base / "model.safetensors")
    assert_refused(files, "quantized with gptq.*Merge into the unquantized model")
    save_file(weights | packed, files.base / "model.safetensors")
    merge(files)
    assert load_file(files.out / "model.safetensors")["x.qweight"].tolist() == [0, 1, 2, 3]
    assert json.loads((files.out / "config.json").read_text())["quantization_config"] == scheme


@pytest.mark.parametrize(
    ("scheme", "biases", "message"),
    [
        ({"mode": None}, (3, 1), "mode=None.*MLX does not know"),
        ({"bits": "4"}, (3, 1), "bits='4'.*MLX does not know"),
        ({}, (2, 1), "is not stored as the config's"),
        ({}, None, "is not stored as the config's"),
    ],
)
def test_a_quantization_that_does_not_fit(files, monkeypatch, scheme, biases, message):
    monkeypatch.setitem(sys.modules, "mlx_vlm.utils", None)  # it takes seconds to import
    parts = {"weight": np.zeros((3, 4), np.uint32), "scales": np.ones((3, 1), np.float32)}
    if biases:
        parts["biases"] = np.ones(biases, np.float32)
    weights = {WEIGHT.replace("weight", end): x for end, x in parts.items()}
    save_file(weights, files.base / "model.safetensors")
    edit_json(files.base / "config.json", quantization={"group_size": 32, "bits": 4} | scheme)
    assert_refused(files, message)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("adapter/adapter_config.json", {"lora_alpha": 10**400}, "not a finite number"),
        ("adapter/adapter_config.json", {"lora_alpha": 1e300}, "is not finite in float32"),
        ("adapter/adapter_config.json", {"revision": 7}, "revision is 7; expected a string"),
        ("base/config.json", {"tie_word_embeddings": "false"}, "expected true or false"),
    ],
)
def test_a_setting_that_cannot_be_honoured(files, file, changes, message):
    edit_json(files.root / file, **changes)
    assert_refused(files, message)


def test_a_slow_merge_shows_progress_in_a_pipe(files, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_LOG_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(os, "fsync", lambda descriptor: time.sleep(0.05))
    merge(files)
    assert "Flushing (100% of the weights are written)\n" in capsys.readouterr().err


def test_an_output_that_is_a_loop_of_links(files):
    files.out.symlink_to(files.out)
    assert_refused(files, "a loop of links", force=True)


def test_a_folder_of_links_on_the_way_to_the_base_is_not_replaced(files):
    source = files.base
    for folder in (files.out, files.root / "links to links"):
        folder.mkdir()
        for path in source.iterdir():
            (folder / path.name).symlink_to(path)
        files.base = source = folder
    assert_refused(files, "would overwrite the input", force=True)


def test_a_base_that_is_named_like_the_staging_folder(files):
    files.base = files.base.rename(files.root / ".out.partial")
    assert_refused(files, "would overwrite the input")


@pytest.mark.parametrize("shows_as_mount", [True, False], ids=["disk", "bind-mount"])
def test_an_output_that_is_a_mount_point(files, monkeypatch, shows_as_mount):
    rename = os.rename

    def rename_unless_mounted(source, target):
        if files.out in (Path(source), Path(target)):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        rename(source, target)

    (files.out / "lost+found").mkdir(parents=True)
    monkeypatch.setattr(os, "rename", rename_unless_mounted)
    monkeypatch.setattr(os.path, "ismount", lambda path: shows_as_mount and path == files.out)
    merge(files)
    (files.out / "old.txt").write_text("from the first merge")
    edit_json(files.adapter / "adapter_config.json", lora_alpha=4)
    merge(files, expected=5.0, force=True)
    names = {path.name for path in files.out.iterdir()}
    assert names == {"config.json", "model.safetensors", INDEX, "lost+found"}
    assert not list(files.root.glob(".*"))


def test_work_that_cannot_be_moved_into_place_is_kept(files):
    def write_while_a_stranger_takes_the_name():
        with folders.staged(files.out, 0, force=False) as staging:
            (staging / "result").write_text("hours of work")
            save_base(files.out)

    with pytest.raises(mk.MergeError, match="It is kept in") as error:
        write_while_a_stranger_takes_the_name()
    (kept,) = files.root.glob("*/result")
    assert str(kept.parent) in str(error.value)
    assert (files.out / "config.json").exists()


@pytest.fixture
def hub(files, monkeypatch):
    """Stands in for a repository with two revisions, each with a model in a subfolder too."""
    for revision, value in {"main": 10.0, "refs/pr/1": 20.0}.items():
        save_base(files.root / "hub" / revision, value)
        save_base(files.root / "hub" / revision / "steps" / "500", value + 5)
        (files.root / "hub" / revision / "logo.png").write_text("a picture")

    def list_files(repository, revision):
        root = files.root / "hub" / (revision or "main")
        return [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]

    def download(repository, revision, allow_patterns):
        for file in list_files(repository, revision):
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                (target := files.root / "cache" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(files.root / "hub" / (revision or "main") / file, target)
        return files.root / "cache"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)


@pytest.mark.parametrize(
    ("name", "revision", "expected", "note"),
    [
        ("an/owner", None, 12, "Left on the hub: logo.png, steps/."),
        ("an/owner", "refs/pr/1", 22, "The base is revision refs/pr/1"),
        ("an/owner@main", "refs/pr/1", 12, "was trained on revision refs/pr/1"),
        ("a/copy", "refs/pr/1", 12, "was trained on revision refs/pr/1"),
        ("an/owner/steps/500", None, 17, ""),
        ("an/owner/steps/500@refs/pr/1", None, 27, ""),
    ],
)
@pytest.mark.usefixtures("hub")
def test_a_revision_and_a_subfolder(files, name, revision, expected, note):
    config = files.adapter / "adapter_config.json"
    edit_json(config, base_model_name_or_path="an/owner", revision=revision)
    files.base = name
    assert note in merge(files, expected)


@pytest.mark.parametrize("is_on_the_hub", [False, True])
@pytest.mark.usefixtures("hub")
def test_the_licence_and_a_sentence_transformer_s_modules_are_kept(files, is_on_the_hub):
    source = files.root / "hub" / "main"
    save_base(source / "2_Dense")
    (source / "LICENSE").write_text("terms")
    files.base = "an/owner" if is_on_the_hub else source
    merge(files, expected=12)
    for name in ("LICENSE", "2_Dense/config.json", "2_Dense/model.safetensors"):
        assert (files.out / name).read_bytes() == (source / name).read_bytes()


def cache_offline(files, monkeypatch, absent):
    """Puts the base in the hub's own cache, with a listing that also has the file `absent`."""
    listings = pytest.importorskip("huggingface_hub._tree_cache")
    repository, commit = files.root / "cache" / "models--an--owner", "c" * 40
    snapshot = shutil.copytree(files.base, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    names = [absent, *(path.name for path in snapshot.iterdir())]
    entry = listings.TreeCacheEntry(size=1, blob_id="b" * 40)
    listings.write_tree_cache(str(repository), commit, dict.fromkeys(names, entry))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(files.root / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    files.base = "an/owner"


@pytest.mark.parametrize("absent", ["mtp.safetensors", "spiece.model", "vocab.json"])
def test_offline_a_base_that_another_library_downloaded(files, monkeypatch, absent):
    cache_offline(files, monkeypatch, absent)
    assert "the cached files of an/owner were read" in merge(files)


def test_offline_a_download_that_was_interrupted(files, monkeypatch):
    cache_offline(files, monkeypatch, "tokenizer.json")
    assert_refused(files, r"(?s)cannot be downloaded.*missing \(tokenizer.json\)")


def test_a_folder_may_not_be_the_revision_that_the_adapter_names(files):
    edit_json(files.adapter / "adapter_config.json", revision="v2")
    assert "was trained on revision v2" in merge(files)


@pytest.fixture
def converter(files, monkeypatch):
    """A shell script stands in for the converter's Python. It writes its arguments as the file."""
    for name in ("MLXKERNELS_LLAMA_CPP", "MLXKERNELS_LLAMA_CPP_PYTHON"):
        monkeypatch.delenv(name, raising=False)
    (files.root / "convert_hf_to_gguf.py").write_text("import no_such_module")
    (python := files.root / "another python").write_text(
        '#!/bin/sh\n[ "$2" = --help ] && echo --no-mtp && exit\nprintf "%s\\n" "$@" > "$4"\n'
        'case "$*" in *--fail*) echo unknown architecture >&2; exit 1;; esac\n'
    )
    python.chmod(0o755)
    return {"gguf": True, "llama_cpp": files.root, "llama_cpp_python": python}


def test_the_converter_is_checked_before_the_merge(files, converter):
    assert_refused(files, "Name its folder with --llama-cpp", gguf=True)
    assert_refused(files, "converter is not at", gguf=True, llama_cpp=files.base)
    assert_refused(files, "no_such_module'\n.*--llama-cpp-python", gguf=True, llama_cpp=files.root)
    assert_refused(files, "cannot be run", **converter | {"llama_cpp_python": files.root / "none"})
    assert_refused(files, "expected a list", **converter, gguf_flags="--no-lazy")
    assert_refused(files, "Leave --outfile out", **converter, gguf_flags=["--outfile=x"])
    save_file({"conv1d.weight": np.ones((8, 4, 1))}, files.base / "model-2.safetensors")
    assert_refused(files, "needs Hugging Face's layout", **converter)


@pytest.mark.parametrize("flag", ["--llama-cpp", "--llama-cpp-python", "--gguf-flags"])
def test_the_converter_s_options_need_gguf(files, capsys, flag):
    assert main(["merge", *map(str, (files.base, files.adapter, files.out)), flag, "x"]) == 2
    assert "Add --gguf" in capsys.readouterr().err
    assert not files.out.exists()


def test_an_untied_head_that_the_converter_would_drop(files, converter):
    edit_json(files.base / "config.json", model_type="gemma2")
    embedding = {"model.embed_tokens.weight": np.ones((3, 32), np.float32)}
    save_file(embedding, files.base / "model.safetensors")
    path = files.adapter / "adapter_model.safetensors"
    module = WEIGHT.removesuffix(".weight")
    save_file({name.replace(module, "lm_head"): x for name, x in load_file(path).items()}, path)
    assert_refused(files, "gemma2 is always tied", **converter)


def test_a_converter_that_fails_leaves_the_merge(files, converter):
    with pytest.raises(mk.MergeError, match=r"unknown architecture\n.*is kept in"):
        merge(files, **converter, gguf_flags=["--fail"])
    assert_merged(files)
    assert len(list(files.out.iterdir())) == 3


@pytest.mark.parametrize(
    ("model_type", "tensor", "is_told"),
    [("qwen3_5", "x", True), ("qwen3_5", "mtp.fc.weight", False), ("llama", "x", False)],
)
def test_the_converter_s_arguments(files, converter, model_type, tensor, is_told):
    edit_json(files.base / "config.json", model_type=model_type)
    save_file({tensor: np.ones(2)}, files.base / "model-2.safetensors")
    files.out = files.root / "-out; $(x)"
    command = ["merge", files.base, files.adapter, files.out, "--gguf", "--llama-cpp", files.root]
    command += ["--llama-cpp-python", converter["llama_cpp_python"]]
    assert main([*map(str, command), "--gguf-flags=--outtype q8_0 --metadata 'a $b'"]) == 0
    arguments = (files.out / "model-q8_0.gguf").read_text().splitlines()
    assert {str(files.out), "--model-name=-out; $(x)", "a $b"} <= set(arguments)
    assert ("--no-mtp" in arguments) == is_told


def test_a_base_and_an_adapter_in_the_wrong_order(files):
    files.base, files.adapter = files.adapter, files.base
    assert_refused(files, "adapter_config.json is missing. Name the base first")
