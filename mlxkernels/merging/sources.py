"""Finds the base and the adapter, on disk or on Hugging Face's hub."""

import fnmatch
import glob
import importlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from mlxkernels.core.errors import MergeError
from mlxkernels.merging.other_files import KEPT_FOLDERS

Source = str | os.PathLike[str]

_PART = r"\w[\w.-]*"
_HUB_NAME = re.compile(
    rf"(?P<repository>{_PART}(/{_PART})?)(?P<subfolder>(/\w[\w .-]*)*)/?(@(?P<revision>\S+))?"
)
_HUB_FILES = [
    *("*.safetensors", "*.json", "*.txt", "*.model", "tokenizer.model.*", "*.tiktoken"),
    *("*.jinja", "*.py", "*.md", "LICENSE*", "NOTICE*"),
]
# Offline, the cache must hold those of these that the repository has. Weights are checked as they
# are read. No library downloads every other file.
_NEEDED_OFFLINE = [
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json"),
]


# A folder, which is absolute but whose links are not resolved, and notes for the report.
Found = tuple[Path, list[str]]


class _HubName(NamedTuple):
    repository: str
    subfolder: str  # empty, or with a slash at its end
    revision: str | None


def find_adapter(source: Source) -> Path:
    name = _hub_name(source, "adapter")
    return _download(name, "adapter")[0] if name else _local(source)


def find_base(source: Source, trained_on: object, revision: object) -> Found:
    """`trained_on` and `revision` are what the adapter's config says of its base, if anything."""
    if revision is not None and not isinstance(revision, str):
        raise MergeError(f"the adapter's revision is {revision!r}; expected a string.")
    name, notes = _hub_name(source, "base"), []
    # A revision means nothing in another repository, such as a quantized copy.
    is_same = name and (not trained_on or str(trained_on).lower() == name.repository.lower())
    if name and is_same and revision and not name.revision:
        name = name._replace(revision=revision)
        notes.append(f"The base is revision {revision}, which the adapter's config names.")
    elif revision and not (name and name.revision == revision):
        notes.append(
            f"The adapter was trained on revision {revision} of {trained_on or 'its base'}. "
            f"Check that {source} holds the same weights."
        )
    if not name:
        return _local(source), notes
    folder, more = _download(name, "base")
    return folder, notes + more


def _local(source: Source) -> Path:
    return Path(os.path.expanduser(source)).absolute()


def _hub_name(source: Source, role: str) -> _HubName | None:
    """Returns None for a folder on disk, which comes before a hub name."""
    if (path := _local(source)).is_dir():
        return None
    found = isinstance(source, str) and not path.exists() and _HUB_NAME.fullmatch(source)
    if not found:
        raise MergeError(
            f"the {role} {source} is not a folder. Name a folder, or a model on the hub as "
            "OWNER/NAME[/SUBFOLDER][@REVISION]."
        )
    return _HubName(found["repository"], f"{found['subfolder']}/".lstrip("/"), found["revision"])


def _download(name: _HubName, role: str) -> Found:
    hub, (repository, subfolder, revision) = importlib.import_module("huggingface_hub"), name
    try:
        listed = hub.list_repo_files(repository, revision=revision)
    except Exception as error:  # the hub and its HTTP client have many types
        return _from_cache(name, role, error)
    files = [file.removeprefix(subfolder) for file in listed if file.startswith(subfolder)]
    if not (wanted := list(filter(_is_wanted, files))):
        raise MergeError(f"the {role} {repository}/{subfolder} holds no model. Check its name.")
    try:
        patterns = [glob.escape(subfolder + file) for file in wanted]
        snapshot = hub.snapshot_download(repository, revision=revision, allow_patterns=patterns)
    except Exception as error:
        raise _unavailable(name, role, str(error)) from None
    left = sorted({re.sub("/.*", "/", file) for file in files if file not in wanted})
    notes = [f"Left on the hub: {', '.join(left)}."] if left else []
    return Path(snapshot, subfolder), notes


def _is_wanted(file: str) -> bool:
    if "/" in file:
        return bool(KEPT_FOLDERS.fullmatch(file.partition("/")[0]))
    is_a_second_copy = file.startswith("consolidated")
    return not is_a_second_copy and any(fnmatch.fnmatch(file, pattern) for pattern in _HUB_FILES)


def _from_cache(name: _HubName, role: str, hub_error: Exception) -> Found:
    hub, (repository, subfolder, revision) = importlib.import_module("huggingface_hub"), name
    needed = [subfolder + file for file in _NEEDED_OFFLINE]
    try:
        snapshot = hub.snapshot_download(
            repository, revision=revision, allow_patterns=needed, local_files_only=True
        )
    except (OSError, ValueError) as error:
        raise _unavailable(name, role, f"{hub_error}\n{error}") from None
    if not (folder := Path(snapshot, subfolder)).is_dir():
        raise _unavailable(name, role, f"{hub_error}\nThe cache has no subfolder {subfolder}.")
    return folder, [f"The hub did not answer, so the cached files of {repository} were read."]


def _unavailable(name: _HubName, role: str, cause: str) -> MergeError:
    title = name.repository + (f"@{name.revision}" if name.revision else "")
    return MergeError(f"the {role} {title} is no folder, and cannot be downloaded: {cause}")
