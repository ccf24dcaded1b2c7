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
_MOST_NEGATIVE_GAINS = 0.25  # as a share of one norm's
_LEAST_MEAN_GAIN = 0.5  # over all norms


class NoHead(ValueError):
    """There is no MTP head that could draft for a model."""


def files_of(source: str | Path, revision: str | None) -> list[Path]:
    """The files that may hold the head. Of a model on the hub, no other is downloaded."""
    path = Path(source).expanduser()
    if not path.exists():
        if not re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", str(source)):
            raise NoHead(f"[load_mtp] {source} is no folder, file or Hugging Face name.")
        path = _download(str(source), revision)
    return [path] if path.is_file() else _files_in(path)


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.safetensors"))


def _download(name: str, revision: str | None) -> Path:
    """It asks for no file that it can do without, since offline all of them must be cached."""
    index = _snapshot(name, revision, [_INDEX]) / _INDEX
    if index.exists():
        listed = json.loads(index.read_bytes())["weight_map"]
        shards = {x for key, x in listed.items() if _PREFIX.match(key) or _OWN_WEIGHT in listed}
    else:
        shards = {"model.safetensors"}
    if shards and read_head(_files_in(folder := _snapshot(name, revision, sorted(shards)))):
        return folder
    return _snapshot(name, revision, ["*mtp*.safetensors"])


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub and its HTTP library each have their own types
        raise NoHead(
            f"[load_mtp] {name} is no local folder, and the Hugging Face hub or its cache cannot "
            f"provide it: {error}"
        ) from error


def read_head(files: list[Path]) -> dict[str, Any]:
    """By the names of `MtpHead`. It is empty if the files hold no head."""
    mx, found = namespace("mlx"), dict[str, Any]()
    for file in files:
        try:
            weights = mx.load(str(file), format="safetensors")
        except (RuntimeError, ValueError) as error:
            raise NoHead(f"[load_mtp] {file} cannot be read: {error}") from error
        own = {_PREFIX.sub("", key): x for key, x in weights.items() if _PREFIX.match(key)}
        found |= weights if _OWN_WEIGHT in weights else own
    norms = {key: x for key, x in found.items() if "norm" in key}
    if norms and _are_gains_less_one(list(norms.values())):
        found |= {key: x + 1.0 for key, x in norms.items()}
    return _with_experts_stacked(found)


def _are_gains_less_one(norms: list[Any]) -> bool:
    """Hugging Face stores a norm's gain less 1, and MLX the gain.

    Tools copy a head's tensors under either's names and metadata, so only the values can tell.
    Gains are positive with few exceptions, and a head has norms with many gains below 1.
    """
    if any((x <= 0).mean().item() > _MOST_NEGATIVE_GAINS for x in norms):
        return True
    mx = namespace("mlx")
    mean = mx.concatenate([x.flatten() for x in norms]).astype(mx.float32).mean().item()
    if not mean >= _LEAST_MEAN_GAIN:
        raise NoHead(
            f"[load_mtp] The weights of the head's norms average {mean:.2f}, so they could be "
            "gains, as in MLX, or gains less 1, as on Hugging Face. Name the original checkpoint."
        )
    return False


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
