"""A tokenizer or a chat template that was saved with the adapter replaces the base's.

transformers combines several files into one tokenizer, so a file that only the base has can
override the adapter's settings. The files are therefore replaced in groups.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from mlxkernels.core.errors import MergeError
from mlxkernels.merging.json_files import Json, read_json, sections

TEMPLATE_FOLDER = "additional_chat_templates"
_CONFIG, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_PROCESSOR_TEMPLATE = "chat_template.json"
_TEMPLATES = {"chat_template.jinja", _PROCESSOR_TEMPLATE, TEMPLATE_FOLDER}
_VOCABULARY = re.compile(
    r"tokenizer(\.[\d.]+)?\.json|tokenizer\.model.*|tekken\.json|vocab\.(json|txt)|merges\.txt"
    r"|.*\.(model|tiktoken)"
)
_OTHERS = re.compile(r"added_tokens\.json|tokenization_.*\.py|\w*processor_config\.json")


def files_in(adapter: Path) -> dict[str, Path]:
    return {
        path.name: path
        for path in sorted(adapter.iterdir())
        if path.name in (_CONFIG, _SPECIAL_TOKENS, *_TEMPLATES)
        or _VOCABULARY.fullmatch(path.name)
        or _OTHERS.fullmatch(path.name)
    }


def outdated(base: Path, adapter: Path) -> set[str]:
    """The names of the base's files that would change how the adapter's tokenizer behaves."""
    theirs, names = files_in(adapter), set()
    if _CONFIG in theirs:
        names.add(_SPECIAL_TOKENS)
    if any(map(_VOCABULARY.fullmatch, theirs)):
        names |= {"added_tokens.json", *filter(_VOCABULARY.fullmatch, files_in(base))}
        if _CONFIG in theirs:  # it is a whole tokenizer, even if it has no template
            names |= _TEMPLATES - {_PROCESSOR_TEMPLATE}
    if theirs.keys() & _TEMPLATES or _read(theirs, _CONFIG).get("chat_template"):
        names |= _TEMPLATES
    return names


def new_end_token(base: Path, adapter: Path, merged: Mapping[str, Path]) -> int | None:
    """The number of the adapter's end-of-text token, if that is not the base's."""
    text = _end_token(files_in(adapter))
    if text is None or text == _end_token(files_in(base)):
        return None
    try:
        described = _read(merged, "tokenizer.json")
        vocabulary = described.get("model", {}).get("vocab") or _read(merged, "vocab.json")
        if isinstance(vocabulary, list):  # a unigram model lists pairs of a token and its score
            vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
        numbers = vocabulary | _read(merged, "added_tokens.json")
        for number, token in _read(merged, _CONFIG).get("added_tokens_decoder", {}).items():
            numbers[token["content"]] = number
        for token in described.get("added_tokens", []):
            numbers[token["content"]] = token["id"]
        return int(numbers[str(text)])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise MergeError(
            f"the adapter's eos_token {text!r} is not in its tokenizer's files. "
            f"Save the whole tokenizer in {adapter} with save_pretrained."
        ) from None


def set_end_token(config: Json, token: int) -> None:
    """Changes the model's config, which llama.cpp reads too."""
    for section in sections(config):
        if isinstance(section.get("eos_token_id"), list):
            add_stop_token(section, token)
        else:
            section["eos_token_id"] = token


def add_stop_token(config: Json, token: int) -> None:
    """The old tokens stay, since the model may still produce them."""
    old = config.get("eos_token_id")
    others = [x for x in (old if isinstance(old, list) else [old]) if x not in (None, token)]
    config["eos_token_id"] = [token, *others]


def _end_token(files: Mapping[str, Path]) -> object:
    config = _read(files, _CONFIG)
    if "added_tokens_decoder" not in config:  # only then does transformers read the older file
        config |= _read(files, _SPECIAL_TOKENS)
    token = config.get("eos_token")
    return token.get("content") if isinstance(token, dict) else token


def _read(files: Mapping[str, Path], name: str) -> Json:
    return read_json(files[name]) if name in files else {}
