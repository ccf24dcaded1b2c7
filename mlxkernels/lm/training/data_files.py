"""Reads the `.jsonl` files of a fine-tune. mlx-lm's own reader stops at a blank line or a byte
order mark, with an error that names no file.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlxkernels.lm import patch_targets

_FORMS = ("prompt", "completion"), ("messages",), ("text",)  # in the order that mlx-lm tries them


class BadData(ValueError):
    """The examples cannot be trained on. The message names the cause."""


def load_local_dataset(
    stock: Callable[..., Any], data_path: Path, tokenizer: Any, config: Any
) -> tuple[Any, ...]:
    """The examples for training, validation and testing. A file that is absent gives none."""
    create, splits = patch_targets.module("tuner.datasets").create_dataset, []
    for name in ("train", "valid", "test"):
        path = data_path / f"{name}.jsonl"
        records = _records(path) if path.exists() else []
        try:
            splits.append(create(records, tokenizer, config) if records else [])
        except ValueError as error:
            raise BadData(f"{path}: {error}") from None
    return tuple(splits)


def _records(path: Path) -> list[dict[str, Any]]:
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
        first = records[0] if records else record
        if lacking := [key for key in _form_of(first) if record.get(key) is None]:
            raise BadData(f"line {number} of {path} has no {lacking[0]!r}.")
        records.append(record)
    return records


def _form_of(record: dict[str, Any]) -> tuple[str, ...]:
    """The fields that mlx-lm reads from every line of a file that starts with this one."""
    return next((fields for fields in _FORMS if record.keys() >= set(fields)), ())
