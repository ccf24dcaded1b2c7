"""Finds an MTP head's weights in a checkpoint, and brings them into mlx-lm's layout."""

import json
import re
from pathlib import Path
from typing import Any

from mlxkernels.core.arrays import namespace

_PREFIX = re.compile(r"^(?:[\w.]+\.)?mtp\.")
_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+\.\w+)")
_INDEX = "model.safetensors.index.json"
_OWN_WEIGHT = "pre_fc_norm_hidden.weight"  # by which a head without a prefix is known


class NoHead(ValueError):
    """There is no MTP head that could draft for a model."""


def files_of(source: str | Path, revision: str | None) -> list[Path]:
    """The files that may hold the head. Of a model on the hub, no other is downloaded."""
    path = Path(source).expanduser()
    if not path.exists():
        if not re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", str(source)):
            raise NoHead(f"[load_mtp] {source} is no folder, file or Hugging Face name.")
        path = _download(str(source), revision)
    return [path] if path.is_file() else sorted(path.glob("[!.]*.safetensors"))


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [_INDEX, "*mtp*.safetensors"]
    index = Path(snapshot_download(name, revision=revision, allow_patterns=patterns), _INDEX)
    if index.exists():
        listed = json.loads(index.read_bytes())["weight_map"]
        patterns += {
            file for key, file in listed.items() if _PREFIX.match(key) or _OWN_WEIGHT in listed
        }
    else:
        patterns.append("model.safetensors")
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def read_head(files: list[Path]) -> dict[str, Any]:
    """By the names of `MtpHead`. It is empty if the files hold no head."""
    mx, found, is_from_mlx = namespace("mlx"), dict[str, Any](), dict[str, bool]()
    for file in files:
        try:
            weights, metadata = mx.load(str(file), format="safetensors", return_metadata=True)
        except (RuntimeError, ValueError) as error:
            raise NoHead(f"[load_mtp] {file} cannot be read: {error}") from error
        own = {_PREFIX.sub("", key): x for key, x in weights.items() if _PREFIX.match(key)}
        own = weights if _OWN_WEIGHT in weights else own
        found |= own
        is_from_mlx |= dict.fromkeys(own, _has_mlx_layout(weights, metadata))
    # Hugging Face's norms multiply by 1 + weight.
    for key, x in found.items():
        if "norm" in key and not is_from_mlx[key]:
            found[key] = x + 1.0
    return _with_experts_stacked(found)


def _has_mlx_layout(weights: dict[str, Any], metadata: dict[str, str]) -> bool:
    """mlx-lm tells by a convolution's axes. A file without one has only its names and its label."""
    for key, x in weights.items():
        if key.endswith("conv1d.weight"):
            return x.shape[-1] == 1
    return _OWN_WEIGHT in weights or metadata.get("format") == "mlx"


def _with_experts_stacked(weights: dict[str, Any]) -> dict[str, Any]:
    """Hugging Face keeps each expert apart, or all gates and up projections in one array."""
    mx, result = namespace("mlx"), dict[str, Any]()
    apart: dict[str, dict[int, Any]] = {}
    for key, x in weights.items():
        block, _, name = key.rpartition(".experts.")
        if found := _EXPERT.fullmatch(key):
            apart.setdefault(f"{found[1]}.switch_mlp.{found[3]}", {})[int(found[2])] = x
        elif block and name == "gate_up_proj":
            for part, half in zip(("gate", "up"), mx.split(x, 2, axis=-2), strict=True):
                result[f"{block}.switch_mlp.{part}_proj.weight"] = mx.contiguous(half)
        elif block and name == "down_proj":
            result[f"{block}.switch_mlp.down_proj.weight"] = x
        else:
            result[key] = x
    for key, experts in apart.items():
        result[key] = mx.stack([experts[number] for number in sorted(experts)])
    return result
