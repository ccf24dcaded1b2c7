"""The configs name special tokens by number, and have to follow the adapter's tokenizer."""

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import tokenizer
from mlxkernels.merging.json_files import Json, sections
from mlxkernels.merging.tokenizer import Files

_END = "eos_token_id"


class SpecialTokens:
    def __init__(self, base: Files, adapter: Files, merged: Files, rows: object) -> None:
        """`rows` is the size of the merged model's vocabulary, as its config gives it."""
        self.notes: list[str] = []
        self.changed: dict[str, int] = {}  # by the configs' key
        self._reused: set[int] = set()  # numbers that now stand for other tokens
        if not adapter:
            return
        old, new = tokenizer.vocabulary(base), tokenizer.vocabulary(merged)
        self._reused = {number for text, number in old.items() if new.get(text) != number}
        added = {text: number for text, number in new.items() if old.get(text) != number}
        beyond = [text for text, n in added.items() if isinstance(rows, int) and n >= rows]
        if beyond:
            self.notes.append(
                f"The model has {rows} tokens, and cannot read or write {len(beyond)} of the "
                f"adapter's, such as {beyond[0]}. Resize its embeddings before you train."
            )
        before, after = tokenizer.settings(base), tokenizer.settings(adapter)
        for role in ("eos_token", "bos_token", "pad_token"):
            text = _text(after.get(role))
            if text is None or text in beyond:
                continue
            if text == _text(before.get(role)) and not (text in old and text in added):
                continue
            if text in new:
                self.changed[f"{role}_id"] = new[text]
            elif role == "eos_token":
                raise MergeError(
                    f"the adapter's eos_token {text!r} is not in its tokenizer's files. "
                    "Save the whole tokenizer in the adapter's folder with save_pretrained."
                )
        if _END in self.changed:
            self.notes.append(f"Generation now stops at the adapter's token {self.changed[_END]}.")

    def update_model_config(self, config: Json) -> None:
        """llama.cpp reads it too. Its padding token stays, since some models count from that."""
        if _END not in self.changed:
            return
        for section in sections(config):
            old = section.get(_END)
            section[_END] = self._stop_tokens(old) if isinstance(old, list) else self.changed[_END]

    def in_generation_config(self, config: Json) -> Json:
        stops = {_END: self._stop_tokens(config.get(_END))} if _END in self.changed else {}
        return config | self.changed | stops

    def _stop_tokens(self, old: object) -> list[object]:
        """The old tokens stay, since the model may still produce them."""
        new = self.changed[_END]
        listed = old if isinstance(old, list) else [old]
        return [new, *(x for x in listed if x not in (None, new, *self._reused))]


def _text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return None if text is None else str(text)
