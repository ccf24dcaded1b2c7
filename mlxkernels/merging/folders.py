"""Finding the input folders, and making the output appear whole or not at all."""

import contextlib
import fcntl
import importlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlxkernels.core.errors import MergeError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


def locate(source: str | os.PathLike[str], role: str) -> Path:
    """A folder, or else a Hugging Face name, which is downloaded."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise MergeError(f"the {role} {path} is not a folder.")
    try:
        hub = importlib.import_module("huggingface_hub")
        return Path(
            hub.snapshot_download(source, allow_patterns=_HUB_FILES, ignore_patterns=["*/*"])
        )
    except Exception as error:  # the hub and its HTTP client have many types
        raise MergeError(
            f"the {role} {source} is no folder, and cannot be downloaded: {error}"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, it accepts a byte-order mark
    except FileNotFoundError:
        raise MergeError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise MergeError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise MergeError(f"{path} holds a {type(content).__name__}; expected a JSON object.")
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def check_output(out: Path, inputs: Sequence[Path], force: bool) -> None:
    """`out` is resolved."""
    if not out.exists():
        return
    for folder in inputs:
        files = [path.resolve() for path in folder.iterdir()]  # they may be links
        holders = {parent for path in files for parent in (path, *path.parents) if parent.exists()}
        if out.is_relative_to(folder) or any(map(out.samefile, holders)):
            raise MergeError(f"the output {out} would overwrite the input {folder}.")
    if not force:
        raise MergeError(f"the output {out} exists. Use --force, or force=True, to replace it.")
    if not out.is_dir() or (any(out.iterdir()) and not (out / "config.json").is_file()):
        raise MergeError(f"the output {out} exists and is no model folder, so it is not replaced.")


@contextlib.contextmanager
def staged(out: Path, nbytes: int, force: bool) -> Iterator[Path]:
    """An empty folder that becomes `out` at the end. A killed run's is reused by the next."""
    staging = out.with_name(f".{out.name}.partial")
    if staging.is_symlink():
        raise MergeError(f"{staging} is a link, where the merge needs a folder of its own.")
    staging.mkdir(parents=True, exist_ok=True)
    with _locked(staging):
        try:
            for path in staging.iterdir():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            if nbytes > (free := shutil.disk_usage(staging).free):
                raise MergeError(
                    f"the disk is too full: {out} needs {nbytes / 1e9:.2f} GB, "
                    f"and {free / 1e9:.2f} are free."
                )
            yield staging
            for path in staging.rglob("*"):
                with _descriptor(path) as descriptor:
                    os.fsync(descriptor)
            _move(staging, out, force)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise


def _move(staging: Path, out: Path, force: bool) -> None:
    if not (force and out.exists()):
        staging.rename(out)  # fails if someone has filled that folder meanwhile
        return
    old = out.rename(tempfile.mkdtemp(prefix=f".{out.name}.replaced-", dir=out.parent))
    try:
        staging.rename(out)
    except BaseException:
        old.rename(out)
        raise
    shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _descriptor(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(descriptor), folder.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise MergeError(f"another merge is writing to {folder}.")
        yield
