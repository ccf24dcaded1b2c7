"""Decides whether the embedding and the head are one weight after a merge."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlxkernels.core.errors import MergeError
from mlxkernels.merging.layout import Layout
from mlxkernels.merging.names import is_embedding
from mlxkernels.merging.updates import Adapter

_ALSO_SHARED = "encoder.embed_tokens", "decoder.embed_tokens"  # in T5, BART and their relatives


class Tying(NamedTuple):
    tensors: Sequence[str] = ()  # those of the base that go on holding the one weight
    is_parted: bool = False  # the base is tied, and the adapter unties it
    new_head: tuple[str, str] | None = None  # the embedding, and the name for its copy


def settle(layout: Layout, adapter: Adapter) -> Tying:
    """Also tells the layout the outcome, and where each name of a tied weight leads."""
    embeddings, was_tied, layout.is_tied = _token_embeddings(layout), layout.is_tied, False
    if len(embeddings) != 1 or not was_tied:
        return Tying()
    (embedding,), head = embeddings, layout.tensor("lm_head.weight")
    if head is not None and not _are_tied(layout, embedding, head, adapter.is_mlx):
        return Tying()
    is_shared = layout.spelled(embedding) == "shared"
    twins = ["lm_head", *(_ALSO_SHARED if is_shared else ())]
    names = layout.spelled(embedding), *twins
    saved = [x for x in adapter.whole if layout.spelled(x.name) in names]
    differ = any(not np.array_equal(saved[0].value.read(), x.value.read()) for x in saved[1:])
    if not differ and not any(x.unties for x in saved):
        stored = {name: layout.tensor(name) for name in twins}
        for name in twins:
            layout.alias(name, stored[name] or embedding)
        layout.is_tied = True
        return Tying([embedding, *filter(None, stored.values())])
    if is_shared:
        raise MergeError(
            f"the adapter trained {saved[0].name} apart from the embedding that the encoder, "
            "the decoder and the head share, and this model's config cannot untie them. "
            "Keep the adapter unmerged."
        )
    if head is not None:
        return Tying(is_parted=True)
    head = _name_for_head(layout, embedding, [x.name for x in saved])
    layout.alias("lm_head", head)
    return Tying(is_parted=True, new_head=(embedding, head))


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


def _are_tied(layout: Layout, embedding: str, head: str, is_mlx: bool) -> bool:
    """Whatever the config says, transformers keeps apart two stored tensors that differ."""
    if is_mlx:
        return layout.shapes[embedding] == layout.shapes[head]
    ours, theirs = (layout.base.weights[name].parts.values() for name in (embedding, head))
    return all(x.equals(y) for x, y in zip(ours, theirs, strict=False))


def _name_for_head(layout: Layout, embedding: str, saved: Sequence[str]) -> str:
    if embedding.startswith("language_model."):
        return "language_model.lm_head.weight"
    if embedding.endswith("embed_in.weight"):
        return "embed_out.weight"
    heads = (name for name in saved if layout.spelled(name) == "lm_head")
    return next(heads, "lm_head.weight")
