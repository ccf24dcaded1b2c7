"""A base of one weight and an adapter for it, for tests that are about the other files."""

import json
import types

import numpy as np
from safetensors.numpy import load_file, save_file

import mlxkernels as mk

WEIGHT, INDEX = "model.layers.0.mlp.up_proj.weight", "model.safetensors.index.json"


def save_base(folder, value=1.0):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    save_file({WEIGHT: np.full((3, 32), value, np.float32)}, folder / "model.safetensors")
    return folder


def save_files(tmp_path):
    """The adapter adds 2 to each element of the base's only weight, which is 1."""
    (adapter := tmp_path / "adapter").mkdir()
    factors = {"lora_A": np.ones((1, 32), np.float32), "lora_B": np.ones((3, 1), np.float32)}
    save_file(
        {WEIGHT.replace("weight", f"{name}.weight"): x for name, x in factors.items()},
        adapter / "adapter_model.safetensors",
    )
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 2}')
    base = save_base(tmp_path / "base")
    return types.SimpleNamespace(base=base, adapter=adapter, out=tmp_path / "out", root=tmp_path)


def merge(files, expected=3.0, **options):
    report = mk.merge_adapter(files.base, files.adapter, files.out, **options)
    assert_merged(files, expected)
    return str(report)


def assert_merged(files, expected=3.0):
    shard = json.loads((files.out / INDEX).read_text())["weight_map"][WEIGHT]
    assert (load_file(files.out / shard)[WEIGHT] == expected).all()
