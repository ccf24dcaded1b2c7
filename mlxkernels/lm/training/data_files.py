"""Reads the `.jsonl` files of a fine-tune. mlx-lm's own reader stops at a blank line or a byte
order mark, with an error that names no file.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlxkernels.lm.patching import patch_targets

# The forms of an example, in the order that mlx-lm tries them. Each field has its usual name, and
# the setting that gives it another.
_FORMS = (
    {"prompt": "prompt_feature", "completion": "completion_feature"},
    {"messages": "chat_feature"},
    {"text": "text_feature"},
)


class BadData(ValueError):
    """The examples cannot be trained on. The message names the cause."""


def load_local_dataset(
    stock: Callable[..., Any], data_path: Path, tokenizer: Any, config: Any
) -> tuple[Any, ...]:
    """The examples for training, validation and testing. A file that is absent gives none."""
    create, splits = patch_targets.module("tuner.datasets").create_dataset, []
    if not data_path.is_dir():
        raise BadData(f"--data is {data_path}; expected the folder that holds train.jsonl.")
    for name in ("train", "valid", "test"):
        path = data_path / f"{name}.jsonl"
        records = _records(path, config) if path.exists() else []
        if not records and getattr(config, name, False):
            raise BadData(f"--{name} needs examples in {path}, which is missing or empty.")
        try:
            splits.append(create(records, tokenizer, config) if records else [])
        except ValueError as error:
            raise BadData(f"{path}: {error}") from None
    return tuple(splits)


def _records(path: Path, config: Any) -> list[dict[str, Any]]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise BadData(f"{path} is not UTF-8 ({error.reason}). Save it as that.") from None
    records: list[dict[str, Any]] = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"is not JSON ({error.msg}, at column {error.colno})"
            raise BadData(
                f"line {number} of {path} {cause}. Each line holds one example."
            ) from None
        if not isinstance(record, dict):
            raise BadData(f"line {number} of {path} is not a JSON object; expected one example.")
        if fault := _fault(record, records[0] if records else record, config):
            raise BadData(f"line {number} of {path} {fault}.")
        records.append(record)
    return records


def _fault(record: dict[str, Any], first: dict[str, Any], config: Any) -> str | None:
    """mlx-lm reads from every line of a file the fields that its first line has."""
    forms = [{name: getattr(config, key, name) for name, key in x.items()} for x in _FORMS]
    whole = [form for form in forms if first.keys() >= set(form.values())]
    in_part = [form for form in forms if first.keys() & set(form.values())]
    if not in_part:
        expected = " or ".join(" and ".join(map(repr, form.values())) for form in forms)
        return f"has {', '.join(map(repr, record)) or 'no field'}; expected {expected}"
    for field, name in (whole or in_part)[0].items():
        if (value := record.get(name)) is None or (field == "text" and value == ""):
            return f"has no {name!r}"
        if field == "messages" and not _is_chat(value):
            return f"has a {name!r} that is not a list of messages, each with its 'content'"
        if field != "messages" and not isinstance(value, str | list):
            return f"has a {name!r} that is not text"
    return None


def _is_chat(value: object) -> bool:
    """A template gives nothing for a message with no content, unless it calls a tool."""
    if not isinstance(value, list) or not value:
        return False
    return all(
        isinstance(message, dict)
        and (message.get("content") is not None or "tool_calls" in message)
        for message in value
    )
