"""A tokenizer, template or processor that was saved with the adapter replaces the base's.

transformers combines several files into one tokenizer, so a file that only the base has can
override the adapter's settings. The files are therefore replaced in groups.
"""

import importlib
import re
from collections.abc import Mapping
from pathlib import Path

from mlxkernels.core.errors import MergeError
from mlxkernels.merging.json_files import Json, read_json

TEMPLATE_FOLDER, GENERATION = "additional_chat_templates", "generation_config.json"
_CONFIG, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_ADDED_TOKENS, _PROCESSOR = "added_tokens.json", "processor_config.json"
_TEMPLATE, _PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
_TEMPLATES = {_TEMPLATE, _PROCESSOR_TEMPLATE, TEMPLATE_FOLDER}
_VOCABULARY = re.compile(
    r"tokenizer(\.[\d.]+)?\.json|tokenizer\.model.*|tekken\.json|vocab\.(json|txt)|merges\.txt"
    r"|.*\.(model|tiktoken)"
)
# transformers no longer saves these, and llama.cpp's converter needs them for some families.
_NATIVE_MODEL = re.compile(r".*\.(model|tiktoken)")
_OTHERS = re.compile(r"tokenization_.*\.py|\w*processor_config\.json")
# A section of the processor's config comes before the file that holds the same settings.
_PROCESSOR_SECTIONS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}

Files = Mapping[str, Path]


def files_in(folder: Path) -> dict[str, Path]:
    return {
        path.name: path
        for path in sorted(folder.iterdir())
        if path.name in (_CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS, GENERATION, *_TEMPLATES)
        or _VOCABULARY.fullmatch(path.name)
        or _OTHERS.fullmatch(path.name)
    }


def outdated(base: Files, adapter: Files) -> set[str]:
    """The names of the base's files that would change how the adapter's tokenizer behaves."""
    names = {_SPECIAL_TOKENS} if _CONFIG in adapter else set()
    if _has_vocabulary(adapter):
        names |= {_ADDED_TOKENS, *filter(_VOCABULARY.fullmatch, base)}
        names -= _native_models_that_fit(base, adapter)
        if _CONFIG in adapter:  # it is a whole tokenizer, even if it has no template
            names |= _TEMPLATES - {_PROCESSOR_TEMPLATE}
    if adapter.keys() & _TEMPLATES or read(adapter, _CONFIG).get("chat_template"):
        names |= _TEMPLATES
    return names


def combined(base: Files, adapter: Files) -> dict[str, Json | str]:
    """The files that cannot be copied from either folder, with their contents."""
    found: dict[str, Json | str] = {}
    config = read(adapter, _CONFIG)
    is_whole = _CONFIG in adapter and _has_vocabulary(adapter)
    if adapter.keys() & {_CONFIG, _SPECIAL_TOKENS} and not is_whole:  # they hold what has changed
        found[_CONFIG] = settings(base) | settings(adapter)
    added = _added_tokens_decoder(adapter)
    if added and _native_models_that_fit(base, adapter):  # their readers look for new tokens here
        merged = settings(adapter) if is_whole else settings(base) | settings(adapter)
        found[_CONFIG] = merged | {"added_tokens_decoder": added}
    if _TEMPLATE not in adapter and not config.get("chat_template"):
        template = read(adapter, _PROCESSOR_TEMPLATE).get("chat_template")
        if isinstance(template, str):  # only a processor reads that file
            found[_TEMPLATE] = template
    hiding = {section for section, name in _PROCESSOR_SECTIONS.items() if name in adapter}
    if hiding and _PROCESSOR in base and _PROCESSOR not in adapter:
        sections = read(base, _PROCESSOR).items()
        found[_PROCESSOR] = {name: x for name, x in sections if name not in hiding}
    return found


def settings(files: Files) -> Json:
    config = read(files, _CONFIG)
    if "added_tokens_decoder" not in config:  # only then does transformers read the older file
        config |= {name: _as_in_a_config(x) for name, x in read(files, _SPECIAL_TOKENS).items()}
    return config


def _as_in_a_config(token: object) -> object:
    """The older file describes a token with the same fields, but does not name their class."""
    if isinstance(token, list):
        return list(map(_as_in_a_config, token))
    if isinstance(token, dict) and "content" in token:
        return {"__type": "AddedToken"} | token
    return token


def vocabulary(files: Files) -> dict[str, int]:
    """The number of each token, as far as the JSON files tell."""
    try:
        described = read(files, "tokenizer.json")
        numbers = described.get("model", {}).get("vocab") or read(files, "vocab.json")
        if isinstance(numbers, list):  # a unigram model lists pairs of a token and its score
            numbers = {token: number for number, (token, _) in enumerate(numbers)}
        numbers |= read(files, _ADDED_TOKENS)
        for number, token in read(files, _CONFIG).get("added_tokens_decoder", {}).items():
            numbers[token["content"]] = number
        for token in described.get("added_tokens", []):
            numbers[token["content"]] = token["id"]
        return {token: int(number) for token, number in numbers.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


def added_tokens(files: Files) -> set[str]:
    """Those that are not ordinary words. `vocabulary` must have understood the files."""
    in_config = read(files, _CONFIG).get("added_tokens_decoder", {}).values()
    described = [*in_config, *read(files, "tokenizer.json").get("added_tokens", [])]
    return {*read(files, _ADDED_TOKENS), *(token["content"] for token in described)}


def read(files: Files, name: str) -> Json:
    return read_json(files[name]) if name in files else {}


def _has_vocabulary(files: Files) -> bool:
    return any(map(_VOCABULARY.fullmatch, files))


def _added_tokens_decoder(files: Files) -> dict[str, Json]:
    """The added tokens of tokenizer.json, in the form that the tokenizer's config has for them."""
    if not vocabulary(files):
        return {}
    tokens = read(files, "tokenizer.json").get("added_tokens", [])
    return {str(token.pop("id")): token for token in tokens}


def _native_models_that_fit(base: Files, adapter: Files) -> set[str]:
    """Those of the base that have the adapter's vocabulary, apart from its added tokens."""
    names = [name for name in base if _NATIVE_MODEL.fullmatch(name) and name not in adapter]
    if not names or "tokenizer.json" not in adapter or not (new := vocabulary(adapter)):
        return set()
    added = set(map(int, _added_tokens_decoder(adapter)))

    def words(numbers: dict[str, int]) -> dict[str, int]:
        return {token: number for token, number in numbers.items() if number not in added}

    if "tokenizer.json" in base:
        return set(names) if words(vocabulary(base)) == words(new) else set()
    return {name for name in names if words(_pieces(base[name])) == words(new)}


def _pieces(path: Path) -> dict[str, int]:
    """The vocabulary of a SentencePiece model. It is empty for a file of another format."""
    try:
        model = importlib.import_module("sentencepiece").SentencePieceProcessor(str(path))
    except ImportError:
        raise MergeError(
            f"only sentencepiece can tell whether {path} fits the adapter's tokenizer. "
            "Install it with: pip install sentencepiece"
        ) from None
    except RuntimeError:
        return {}
    return {model.id_to_piece(number): number for number in range(model.vocab_size())}
