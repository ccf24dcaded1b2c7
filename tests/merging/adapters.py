"""Small mlx-lm checkpoints with adapters."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxkernels as mk
from tests.support import models

TOKENS = mx.array([list(b"Merged, it must say the same.")])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(files, message, **options):
    before = contents(files.root)
    with pytest.raises(mk.MergeError, match=message):
        mk.merge_adapter(files.base, files.adapter, files.out, **options)
    assert contents(files.root) == before


def quantize(base, **scheme):
    model, _ = load(base)
    nn.quantize(model, **scheme)
    mx.eval(model.parameters())
    mx.save_safetensors(str(base / "model.safetensors"), dict(tree_flatten(model.parameters())))
    edit_json(base / "config.json", quantization=scheme, quantization_config=scheme)


def make_adapter(base, folder, kind="lora", size=0.05, **options):
    model, _ = load(base)
    options = {"rank": 4, "scale": 3.0, "dropout": 0.0} | options
    if kind != "full":
        model.freeze()
        linear_to_lora_layers(model, 9, options, use_dora=kind == "dora")
    weights = tree_map(lambda x: x + size * mx.random.normal(x.shape), model.trainable_parameters())
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), dict(tree_flatten(weights)))
    config = {"fine_tune_type": kind, "num_layers": 9, "lora_parameters": options, "iters": 5}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def pair(folder, name="qwen3_5", **options):
    base = models.save(name, folder / "a base")
    return base, make_adapter(base, folder / "an adapter", **options)


def logits(folder, adapter=None):
    return np.array(load(folder, adapter_path=adapter)[0](TOKENS).astype(mx.float32))
