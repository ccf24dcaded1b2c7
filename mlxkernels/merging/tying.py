"""Decides whether the embedding and the head are one weight after a merge."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import heads
from mlxkernels.merging.layout import Layout
from mlxkernels.merging.names import is_embedding
from mlxkernels.merging.updates import Adapter, Whole

# mlx-lm gives these families a head of their own if one is stored, whatever the config says.
_UNTIED_BY_A_STORED_HEAD = {
    *("Klear", "dbrx", "deepseek", "deepseek_v2", "deepseek_v3", "deepseek_v32", "gemma3"),
    *("gemma3_text", "glm4", "gpt_oss", "gptj", "llama4", "longcat_flash", "mimo_v2_flash"),
    *("nemotron_h", "phi", "phimoe", "qwen", "recurrent_gemma", "stablelm"),
}


class Tying(NamedTuple):
    tensors: Sequence[str] = ()  # those of the base that go on holding the one weight
    is_parted: bool = False  # the base is tied, and the adapter unties it
    new_head: tuple[str, str] | None = None  # the embedding, and the name for its copy
    head_for_tokens: str | None = None  # it is apart, and still takes the trained tokens
    shared_values: Sequence[Whole] = ()  # the adapter saved one of them for both ends


def settle(layout: Layout, adapter: Adapter) -> Tying:
    """Also tells the layout the outcome, and where each name of a tied weight leads."""
    embeddings, was_tied, layout.is_tied = _token_embeddings(layout), layout.is_tied, False
    if not was_tied:
        # A stored head takes its own updates, but transformers' Gemma is tied by default.
        is_a_gemma = layout.model_type.startswith("gemma")
        return Tying(head_for_tokens=head_for_tokens(layout, adapter) if is_a_gemma else None)
    head = layout.tensor("lm_head.weight")
    if len(embeddings) != 1:
        _refuse_an_unknown_embedding(layout, adapter, head)
        return Tying()
    (embedding,) = embeddings
    if head is not None and not _are_tied(layout, embedding, head, adapter):
        return Tying(head_for_tokens=head_for_tokens(layout, adapter))
    names = layout.spelled(embedding), "lm_head"
    saved = [x for x in adapter.whole if layout.spelled(x.name) in names]
    are_copies_apart = _are_copies_apart(layout, saved, adapter)
    is_apart = are_copies_apart or _are_updates_apart(layout, names[0], adapter)
    if is_apart and heads.took_part_in_training(layout, adapter):
        name = head or heads.name_beside(layout, embedding, [x.name for x in saved])
        if name is not None and heads.keeps_its_bias(layout, name):
            layout.alias("lm_head", name)
            return Tying(
                is_parted=True,
                new_head=None if head else (embedding, name),
                head_for_tokens=None if heads.has_own_rows(layout, adapter) else name,
                shared_values=[] if are_copies_apart else _for_both_ends(saved, embedding, name),
            )
        if heads.is_stored_under_another_name(layout, embedding):
            return Tying(is_parted=True)
        raise _cannot_untie(embedding)
    layout.alias("lm_head", head or embedding)
    layout.is_tied = True
    return Tying([embedding, head] if head else [embedding])


def differ(saved: Sequence[Whole]) -> bool:
    return any(not np.array_equal(saved[0].value.read(), x.value.read()) for x in saved[1:])


def are_equal(layout: Layout, first: str, second: str) -> bool:
    """Whatever the config says, transformers keeps apart two stored tensors that differ."""
    ours, theirs = (layout.base.weights[name].parts.values() for name in (first, second))
    return all(x.equals(y) for x, y in zip(ours, theirs, strict=False))


def head_for_tokens(layout: Layout, adapter: Adapter) -> str | None:
    """PEFT gives the embedding's trained tokens to a stored head too, if the config ties it."""
    is_denied = layout.base.config.get("tie_word_embeddings") is False
    if is_denied or heads.has_own_rows(layout, adapter):
        return None
    return layout.tensor("lm_head.weight")


def _are_copies_apart(layout: Layout, saved: Sequence[Whole], adapter: Adapter) -> bool:
    if len({layout.spelled(x.name) for x in saved}) > 1:  # the adapter holds both ends
        return differ(saved)
    return any(x.is_a_copy for x in saved) and not adapter.training.ties_copies


def _are_updates_apart(layout: Layout, embedding: str, adapter: Adapter) -> bool:
    """Whether factors or trained tokens changed one end otherwise than the other."""
    training = adapter.training
    with_factors = set(map(layout.spelled, training.with_factors))
    if adapter.is_mlx:  # a tied model has no head there, and uses the adapted embedding as one
        return "lm_head" in with_factors
    if "lm_head" in map(layout.spelled, training.with_tokens):
        return True
    is_repeated = "lm_head" in map(layout.spelled, training.repeating)
    return bool(with_factors & {embedding, "lm_head"}) and not is_repeated


def _for_both_ends(saved: Sequence[Whole], embedding: str, head: str) -> list[Whole]:
    """PEFT may save the tied weight, which may have been resized, under just one of its names."""
    return [saved[0]._replace(name=name) for name in (embedding, head)] if len(saved) == 1 else []


def _token_embeddings(layout: Layout) -> list[str]:
    """The tensors that may be the language model's embedding. It should be just one."""
    found = [
        name
        for name, shape in layout.shapes.items()
        if len(shape) == 2
        and is_embedding(layout.spelled(name))
        and not re.search(r"pos|wpe|type", name)
    ]
    outermost = [name for name in found if "." not in layout.spelled(name)]
    size = layout.base.setting("vocab_size")
    return outermost or [name for name in found if layout.shapes[name][0] == size]


def _refuse_an_unknown_embedding(layout: Layout, adapter: Adapter, head: str | None) -> None:
    """PEFT's change to an embedding would also change a head that may be tied to it."""
    if adapter.is_mlx or head is not None or not heads.took_part_in_training(layout, adapter):
        return
    size = layout.base.setting("vocab_size")
    copies = [x.name for x in adapter.whole if x.is_a_copy]
    for name in [*copies, *adapter.training.with_factors]:
        tensor = layout.tensor(name) if "emb" in name else None
        if tensor is None or layout.shapes[tensor][:-1] != (size,):
            continue
        if not heads.is_stored_under_another_name(layout, tensor):
            raise _cannot_untie(tensor)


def _are_tied(layout: Layout, embedding: str, head: str, adapter: Adapter) -> bool:
    if not adapter.is_mlx:
        return are_equal(layout, embedding, head)
    if layout.families & _UNTIED_BY_A_STORED_HEAD:
        return False
    return layout.shapes[embedding] == layout.shapes[head]


def _cannot_untie(embedding: str) -> MergeError:
    return MergeError(
        f"the adapter trained {embedding} and the head that is tied to it apart, and the merge "
        "cannot write an untied head for this architecture. Keep the adapter unmerged."
    )
