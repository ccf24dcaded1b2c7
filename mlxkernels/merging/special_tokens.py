"""The configs name special tokens by number, and have to follow the adapter's tokenizer."""

import re

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import tokenizer
from mlxkernels.merging.json_files import Json, sections, setting
from mlxkernels.merging.tokenizer import GENERATION, Files

_END, _PADDING = "eos_token_id", "pad_token_id"
_FROM_THE_MODEL = _END, _PADDING, "bos_token_id", "decoder_start_token_id"
_NAMES_TOKENS = re.compile(r"_token_(id|index)$|suppress_tokens$")


class SpecialTokens:
    def __init__(self, base: Files, adapter: Files, merged: Files, rows: int | None) -> None:
        """`rows` is the size of the merged model's vocabulary, if that is known."""
        self.notes: list[str] = []
        self._base, self._adapter = base, adapter
        self._changed: dict[str, int] = {}  # by the configs' key
        self._moved: dict[int, int | None] = {}  # a token's new number, or None if it is gone
        if not adapter:
            return
        old, new = tokenizer.vocabulary(base), tokenizer.vocabulary(merged)
        self._moved = _moves(old, new, merged)
        added = {text: number for text, number in new.items() if old.get(text) != number}
        if beyond := [text for text, n in added.items() if rows is not None and n >= rows]:
            raise MergeError(
                f"the model has {rows} tokens, and no rows for {len(beyond)} of the adapter's "
                f"tokenizer, such as {beyond[0]}. If the embedding was resized for training, save "
                "the adapter with save_embedding_layers=True. If training never used these "
                "tokens, remove the tokenizer's files from the adapter's folder."
            )
        before, after = tokenizer.settings(base), tokenizer.settings(adapter)
        for role in ("eos_token", "bos_token", "pad_token"):
            text = _text(after.get(role))
            if text is None:
                continue
            if text == _text(before.get(role)) and not (text in old and text in added):
                continue
            if text in new:
                self._changed[f"{role}_id"] = new[text]
            elif role == "eos_token":
                raise MergeError(
                    f"the adapter's eos_token {text!r} is not in its tokenizer's files. "
                    "Save the whole tokenizer in the adapter's folder with save_pretrained."
                )
        if _END in self._changed:
            self.notes.append(f"Generation now stops at the adapter's token {self._changed[_END]}.")

    def update_model_config(self, config: Json) -> None:
        """llama.cpp reads it too. Its padding token stays, since some models count from that."""
        for section in sections(config):
            tokens = self._renumbered(section)
            tokens.pop(_PADDING, None)
            section |= tokens
            if _END in self._changed:
                old = section.get(_END)
                is_a_list = isinstance(old, list)
                section[_END] = self._stop_tokens(old) if is_a_list else self._changed[_END]

    def generation_config(self, model_config: Json) -> Json | None:
        """The merged model's, or None if the base's file holds, or there is none."""
        if GENERATION in self._adapter:  # it numbers tokens as the adapter does
            config = tokenizer.read(self._adapter, GENERATION)
            if config.get(_END) is None:  # it holds only settings, such as those for sampling
                inherited = self._tokens_of_the_base(model_config).items()
                config |= {key: x for key, x in inherited if config.get(key) is None}
        elif GENERATION in self._base and (self._changed or self._moved):
            config = tokenizer.read(self._base, GENERATION)
            config |= self._renumbered(config)
        else:
            return None
        stops = {_END: self._stop_tokens(config.get(_END))} if _END in self._changed else {}
        return config | self._changed | stops

    def _tokens_of_the_base(self, model_config: Json) -> Json:
        """Without a generation config, transformers takes them from the model's."""
        if GENERATION in self._base:
            return self._renumbered(tokenizer.read(self._base, GENERATION))
        found = {key: setting(model_config, key) for key in _FROM_THE_MODEL}
        return {key: number for key, number in found.items() if number is not None}

    def _renumbered(self, config: Json) -> Json:
        """The tokens that one of the base's configs names, by their numbers after the merge."""
        found: Json = {}
        for key in filter(_NAMES_TOKENS.search, config):
            if isinstance(value := config[key], list):
                numbers = (self._moved.get(x, x) for x in value if isinstance(x, int))
                found[key] = [number for number in numbers if number is not None]
                if key == _END and not found[key] and key not in self._changed:
                    found[key] = value  # generation must still stop
            elif isinstance(value, int):
                number = self._moved.get(value, value)
                # A token that is gone keeps its number, unless the adapter names another.
                found[key] = self._changed.get(key, value) if number is None else number
        return found

    def _stop_tokens(self, old: object) -> list[object]:
        """The old tokens stay, since the model may still produce them."""
        new = self._changed[_END]
        listed = old if isinstance(old, list) else [old]
        return [new, *(x for x in listed if x not in (None, new))]


def _moves(old: dict[str, int], new: dict[str, int], merged: Files) -> dict[int, int | None]:
    """A token is gone only if a word or an older token has its number.

    A new special token in its place is a renaming, and the files may not list every token.
    """
    moves: dict[int, int | None] = {n: new[x] for x, n in old.items() if new.get(x, n) != n}
    owners = {number: text for text, number in new.items()}
    if replaced := [n for text, n in old.items() if text not in new and n in owners]:
        renamed = tokenizer.added_tokens(merged) - old.keys()
        moves |= {number: None for number in replaced if owners[number] not in renamed}
    return moves


def _text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return None if text is None else str(text)
