"""Reads and writes configs."""

import json
from pathlib import Path
from typing import Any

from mlxkernels.core.errors import MergeError

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())  # from bytes, it accepts a byte-order mark
    except FileNotFoundError:
        raise MergeError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise MergeError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise MergeError(f"{path} holds a {type(content).__name__}; expected a JSON object.")
    return content


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def sections(config: Json) -> list[Json]:
    """A model with several modalities keeps the language model's settings apart."""
    return [x for x in (config.get("text_config"), config) if isinstance(x, dict)]


def setting(config: Json, name: str) -> Any:
    return next((section[name] for section in sections(config) if name in section), None)
