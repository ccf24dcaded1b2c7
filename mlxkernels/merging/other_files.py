"""Decides what becomes of every file that is not one of the base's shards."""

import codecs
import re
import shutil
from pathlib import Path

from mlxkernels.merging import tensors, tokenizer
from mlxkernels.merging.checkpoint import Checkpoint
from mlxkernels.merging.json_files import Json, write_json
from mlxkernels.merging.shards import INDEX
from mlxkernels.merging.special_tokens import SpecialTokens

# Files like these would hold the weights from before the merge.
_OLD_WEIGHTS = re.compile(
    r".*\.(bin|pt|pth|ckpt|gguf|onnx|onnx_data|h5|msgpack|npz|index\.json)"
    r"|(model|pytorch_model|consolidated).*\.safetensors"
)
# A tokenizer reads the first, and sentence-transformers has folders such as 1_Pooling.
KEPT_FOLDERS = re.compile(rf"{tokenizer.TEMPLATE_FOLDER}|\d_[A-Z]\w*")


class OtherFiles:
    def __init__(self, base: Checkpoint, adapter: Path, config: Json, rows: int | None) -> None:
        """`config` is that of the merged model, and `rows` is the size of its vocabulary."""
        self._base, self._config = base, config
        from_base, from_adapter = tokenizer.files_in(base.folder), tokenizer.files_in(adapter)
        self._outdated = tokenizer.outdated(from_base, from_adapter)
        self._rewritten = tokenizer.combined(from_base, from_adapter)
        self._copies: dict[str, Path] = {}
        left_out: dict[str, list[str]] = {}
        written = {"config.json", INDEX, *(path.name for path in base.shards.metadata)}
        for path in sorted(base.folder.iterdir()):
            if path.name in written or path.name in from_adapter:
                continue
            if reason := self._reason_to_leave_out(path):
                left_out.setdefault(reason, []).append(path.name + ("/" if path.is_dir() else ""))
            else:
                self._copies[path.name] = path
        self.notes = [f"Left out, {why}: {', '.join(names)}." for why, names in left_out.items()]
        if weights := [name for name in self._copies if name.endswith(".safetensors")]:
            self.notes.append(f"Copied unchanged: {', '.join(weights)}.")
        if from_adapter:
            self.notes.append(f"Taken from the adapter: {', '.join(from_adapter)}.")
        if (adapter / "config.json").exists():
            self.notes.append("The config.json beside the adapter was ignored.")
        self._copies |= from_adapter
        tokens = SpecialTokens(from_base, from_adapter, self._copies, rows)
        tokens.update_model_config(config)
        if (generation := tokens.generation_config(config)) is not None:
            self._rewritten[tokenizer.GENERATION] = generation
        self.notes += tokens.notes
        self.nbytes = sum(path.stat().st_size for path in self._copies.values())

    def _reason_to_leave_out(self, path: Path) -> str | None:
        if path.name in self._outdated:
            return "since the adapter has its own tokenizer or chat template"
        if KEPT_FOLDERS.fullmatch(path.name) and path.is_dir():
            return None
        if not path.is_file() or path.name.startswith((".", "adapter_", "adapters.")):
            return "as no part of the model"
        is_safetensors = path.suffix == ".safetensors" and not _OLD_WEIGHTS.fullmatch(path.name)
        names = tensors.scan(path)[0].keys() if is_safetensors else set()
        if _OLD_WEIGHTS.fullmatch(path.name) or names & self._base.shards.stored.keys():
            return "as weights from before the merge"
        return None

    def write(self, folder: Path) -> None:
        for name, path in self._copies.items():
            if path.is_dir():
                shutil.copytree(path, folder / name)
            elif name.endswith(".json"):  # the libraries cannot read a byte-order mark
                (folder / name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                shutil.copyfile(path, folder / name)
        for name, content in self._rewritten.items():
            if isinstance(content, str):
                (folder / name).write_text(content, encoding="utf-8")
            else:
                write_json(folder / name, content)
        write_json(folder / "config.json", self._config)
