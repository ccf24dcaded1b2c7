"""Finds where the last message of a chat starts, so that a masked prompt hides none of it.

mlx-lm and mlx-vlm take the length of the prompt that would be used to generate that message. But a
template may end that prompt with something that a finished turn lacks, such as a thinking block.
"""

import importlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching.patch_targets import Site

DATASETS = "mlx_lm.tuner.datasets"
_OTHER_ANSWERS = "A", "b"  # at least one starts otherwise than any given answer

Chat: TypeAlias = Sequence[Mapping[str, Any]]
# Gives the tokens or the text of a chat. The flag adds the prompt for the next turn.
Render: TypeAlias = Callable[[Chat, bool], Sequence[object]]


def start_of_answer(render: Render, chat: Chat, whole: Sequence[object]) -> int:
    """The first place in `whole` that follows the prompt, or else depends on the last message."""
    *earlier, last = chat
    prompt = render(earlier, last.get("role") == "assistant")
    if whole[: len(prompt)] == prompt:
        return len(prompt)
    others = ([*earlier, {"role": last.get("role"), "content": x}] for x in _OTHER_ANSWERS)
    return min(_shared_length(whole, render(other, False)) for other in others)


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _tokenized(dataset: Any, chat: Chat, tools: object) -> tuple[list[int], int]:
    def render(messages: Chat, adds_prompt: bool) -> list[int]:
        tokens: list[int] = dataset.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=adds_prompt, return_dict=False
        )
        return tokens

    tokens = render(chat, False)
    return tokens, start_of_answer(render, chat, tokens) if dataset.mask_prompt else 0


def _process_chat(stock: object, self: Any, d: Mapping[str, Any]) -> tuple[list[int], int]:
    return _tokenized(self, d[self.chat_key], d.get("tools"))


def _process_completion(stock: object, self: Any, d: Mapping[str, Any]) -> tuple[list[int], int]:
    question = {"role": "user", "content": d[self.prompt_key]}
    answer = {"role": "assistant", "content": d[self.completion_key]}
    return _tokenized(self, [question, answer], d.get("tools"))


def find() -> Site:
    datasets = importlib.import_module(DATASETS)
    chats = patch_targets.class_in(datasets, "ChatDataset")
    completions = patch_targets.class_in(datasets, "CompletionsDataset")
    changes = digests.replacing(chats, "process", _process_chat, "2b95d6b7")
    changes += digests.replacing(completions, "process", _process_completion, "2d726524")
    return Site("a masked prompt ends where its answer starts", changes)
