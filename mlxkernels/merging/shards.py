"""Decides which of a folder's safetensors files hold the model."""

import re
from pathlib import Path

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import tensors
from mlxkernels.merging.json_files import read_json
from mlxkernels.merging.tensors import Stored

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")


class Shards:
    """transformers reads one file or else the index, and mlx-lm reads every `model*` file."""

    def __init__(self, folder: Path) -> None:
        self.stored: dict[str, Stored] = {}
        self.metadata: dict[Path, dict[str, str]] = {}  # of each shard
        self.notes: list[str] = []
        index = _read_index(folder / INDEX)
        listed = {folder / file for file in index.values()}
        present = {*folder.glob("model*.safetensors"), *filter(Path.exists, listed)}
        if folder / _SINGLE in present - listed:
            required = {folder / _SINGLE}
        elif listed and (listed & present or not present):
            required = listed
        else:
            required = present.union(*map(_siblings, present))
        if not required:
            raise MergeError(
                f"{folder} has no model*.safetensors. Pickled weights are never read: "
                "load the model in transformers, and save it with save_pretrained."
            )
        for path in sorted(required) + sorted(present - required):
            self._add(path, path in required)
        if absent := sorted(index.keys() - self.stored.keys()):
            self.notes.append(
                f"The base's index lists {len(absent)} tensors that no shard holds, such as "
                f"{absent[0]}. The new index lists what is there."
            )

    def _add(self, path: Path, is_required: bool) -> None:
        found, metadata = tensors.scan(path)
        if not (repeated := sorted(found.keys() & self.stored.keys())):
            self.stored |= found
            self.metadata[path] = metadata
        elif is_required:
            raise MergeError(
                f"{repeated[0]} is in both {self.stored[repeated[0]].path} and {path}. "
                "Remove the file that is out of date."
            )


def _siblings(shard: Path) -> list[Path]:
    """The files that a name such as model-00001-of-00003.safetensors promises."""
    if not (parts := _NUMBERED.fullmatch(shard.name)):
        return []
    first = 0 if shard.with_name(f"{parts[1]}00000{parts[3]}").exists() else 1
    numbers = range(first, first + int(parts[4]))
    return [shard.with_name(f"{parts[1]}{number:05}{parts[3]}") for number in numbers]


def _read_index(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    if not isinstance(files := read_json(path).get("weight_map"), dict):
        raise MergeError(f"{path} has no weight_map. Mend it, or remove it.")
    for file in files.values():
        if not (isinstance(file, str) and re.fullmatch(r"[^/\0]+\.safetensors", file)):
            raise MergeError(
                f"{path} names the shard {file!r}; expected a safetensors file in its own folder."
            )
    return files
