"""Merging a LoRA adapter into a random bfloat16 Llama, beside PEFT's load, merge and save."""

import contextlib
import functools
import importlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from mlxkernels.bench.harness import Case, Contender, Runner, Settings, Suite
from mlxkernels.core.arrays import HostArray
from mlxkernels.merging import tensors
from mlxkernels.merging.checkpoint import Checkpoint
from mlxkernels.merging.json_files import write_json
from mlxkernels.merging.merge import merge_adapter
from mlxkernels.merging.shards import INDEX
from mlxkernels.ops.common.samples import relative_error

_RANK, _ALPHA, _SHARD_BYTES = 16, 32, 10**9
_CHECKED = "model.layers.0.mlp.down_proj"

Shapes = Mapping[str, tuple[int, ...]]


def _shapes(sizes: Mapping[str, int]) -> Shapes:
    D, F = sizes["hidden"], 4 * sizes["hidden"]
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{x}_proj": (D, D) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (F, D), "mlp.up_proj": (F, D), "mlp.down_proj": (D, F)}
    layer |= {"input_layernorm": (D,), "post_attention_layernorm": (D,)}
    shapes = {
        f"model.layers.{i}.{name}": s for i in range(sizes["layers"]) for name, s in layer.items()
    }
    return (
        shapes
        | dict.fromkeys(("model.embed_tokens", "lm_head"), (sizes["vocab"], D))
        | {"model.norm": (D,)}
    )


def _save(path: Path, shapes: Shapes, dtype: str) -> None:
    noise = 0.05 * np.random.default_rng(0).standard_normal(1_000_003)
    noise = noise.astype(tensors.DTYPES[dtype])
    arrays = {name: np.resize(noise, shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})


class _Files:
    """In a temporary folder, which lasts as long as this object."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        shapes, self._folder = _shapes(sizes), tempfile.TemporaryDirectory()
        self.base, self.adapter, self.out = (
            Path(self._folder.name, x) for x in ("base", "adapter", "out")
        )
        if (needed := 4 * sum(map(math.prod, shapes.values()))) > shutil.disk_usage(
            self._folder.name
        ).free:
            raise ValueError(
                f"these sizes need {needed / 1e9:.0f} GB of temporary files, which do not fit."
            )
        self.base.mkdir()
        self.adapter.mkdir()
        ends = np.cumsum([2 * math.prod(shape) for shape in shapes.values()])
        files = {
            f"{name}.weight": f"model-{end // _SHARD_BYTES}.safetensors"
            for name, end in zip(shapes, ends, strict=True)
        }
        for file in set(files.values()):
            _save(self.base / file, {n: shapes[n[:-7]] for n in files if files[n] == file}, "BF16")
        write_json(self.base / INDEX, {"metadata": {}, "weight_map": files})
        config = {
            "model_type": "llama",
            "hidden_size": sizes["hidden"],
            "intermediate_size": 4 * sizes["hidden"],
        }
        config |= {
            "num_hidden_layers": sizes["layers"],
            "vocab_size": sizes["vocab"],
            "num_attention_heads": 1,
        }
        write_json(
            self.base / "config.json", config | {"tie_word_embeddings": False, "dtype": "bfloat16"}
        )

        adapted = {name: shape for name, shape in shapes.items() if name.endswith("_proj")}
        factors: dict[str, tuple[int, ...]] = {}
        for name, (rows, columns) in adapted.items():
            factors[f"base_model.model.{name}.lora_A.weight"] = _RANK, columns
            factors[f"base_model.model.{name}.lora_B.weight"] = rows, _RANK
        _save(self.adapter / "adapter_model.safetensors", factors, "F32")
        options = {
            "peft_type": "LORA",
            "r": _RANK,
            "lora_alpha": _ALPHA,
            "target_modules": ".*_proj",
        }
        write_json(self.adapter / "adapter_config.json", options)

    @contextlib.contextmanager
    def without_output(self) -> Iterator[None]:
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()  # or one contender would pay for what another left unwritten
        yield

    def runner(self, merge: Callable[[], object]) -> Runner:
        return Runner(merge, lambda _: [self.checked_weight(self.out)], self.without_output)

    def checked_weight(self, folder: Path) -> HostArray:
        (stored,) = Checkpoint(folder).weights[f"{_CHECKED}.weight"].parts.values()
        return stored.read()

    def error_of(self, results: Sequence[HostArray]) -> float:
        stored = tensors.scan(self.adapter / "adapter_model.safetensors")[0]
        a, b = (
            stored[f"base_model.model.{_CHECKED}.lora_{x}.weight"].read().astype(float)
            for x in "AB"
        )
        return relative_error(
            results[0], self.checked_weight(self.base).astype(float) + _ALPHA / _RANK * b @ a
        )


def _ours(files: _Files) -> Runner:
    return files.runner(lambda: merge_adapter(files.base, files.adapter, files.out, progress=False))


def _peft(files: _Files) -> Runner:
    peft, transformers = map(importlib.import_module, ("peft", "transformers"))

    def run() -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(files.base, dtype="auto")
        merged = peft.PeftModel.from_pretrained(model, files.adapter).merge_and_unload()
        merged.save_pretrained(files.out, max_shard_size=_SHARD_BYTES)

    return files.runner(run)


def _cases(settings: Settings) -> list[Case]:
    files = _Files(settings.sizes)
    contenders = [
        Contender("ours", True, None, functools.partial(_ours, files), 4e-3),
        Contender("PEFT", False, None, functools.partial(_peft, files), 4e-3),
    ]
    return [Case("load, merge and save", 0, 1, 0, 0, 0, files.error_of, contenders)]


def _facts(settings: Settings) -> dict[str, Any]:
    counts = list(map(math.prod, _shapes(settings.sizes).values()))
    bound = min(2 * sum(counts), _SHARD_BYTES) + 12 * max(counts)
    return {
        "model GB": 2 * sum(counts) / 1e9,
        "MiB of a shard and three float32 copies of the largest tensor": bound / 2**20,
    }


SUITE = Suite({"hidden": 2048, "layers": 21, "vocab": 32000}, _cases, _facts)
