"""Finds the base and the adapter, on disk or on Hugging Face's hub."""

import importlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from mlxkernels.core.errors import MergeError

Source = str | os.PathLike[str]

_PART = r"\w[\w.-]*"
_HUB_NAME = re.compile(
    rf"(?P<repository>{_PART}(/{_PART})?)(?P<subfolder>(/\w[\w .-]*)*)/?(@(?P<revision>\S+))?"
)
_HUB_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


class Found(NamedTuple):
    folder: Path  # it is absolute, but its links are not resolved
    notes: list[str]


class _HubName(NamedTuple):
    repository: str
    subfolder: str  # empty, or with a slash at its end
    revision: str | None


def find_adapter(source: Source) -> Path:
    name = _hub_name(source, "adapter")
    return _download(name, "adapter") if name else _local(source)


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
        return Found(_local(source), notes)
    folder = _download(name, "base")
    return Found(folder, notes + _not_downloaded(name, folder))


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


def _download(name: _HubName, role: str) -> Path:
    hub, (repository, subfolder, revision) = importlib.import_module("huggingface_hub"), name
    # This skips every deeper folder but additional_chat_templates, which a tokenizer reads.
    skipped = [f"{subfolder}*/*.{end}" for end in ("safetensors", "json", "txt", "model", "py")]
    try:
        snapshot = hub.snapshot_download(
            repository,
            revision=revision,
            allow_patterns=[subfolder + pattern for pattern in _HUB_FILES],
            ignore_patterns=[*skipped, f"{subfolder}consolidated*"],
        )
    except Exception as error:  # the hub and its HTTP client have many types
        title = repository + (f"@{revision}" if revision else "")
        raise MergeError(
            f"the {role} {title} is no folder, and cannot be downloaded: {error}"
        ) from None
    if not (folder := Path(snapshot, subfolder)).is_dir():
        raise MergeError(f"the {role} {repository} has no model in the subfolder {subfolder}.")
    return folder


def _not_downloaded(name: _HubName, folder: Path) -> list[str]:
    hub = importlib.import_module("huggingface_hub")
    try:
        files = hub.list_repo_files(name.repository, revision=name.revision)
    except Exception:  # offline, the download came from the cache
        return [f"Of {name.repository}, only files like {', '.join(_HUB_FILES)} were read."]
    inside = (
        file.removeprefix(name.subfolder) for file in files if file.startswith(name.subfolder)
    )
    absent = {re.sub("/.*", "/", file) for file in inside if not (folder / file).exists()}
    return [f"Left on the hub: {', '.join(sorted(absent))}."] if absent else []
