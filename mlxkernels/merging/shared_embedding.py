"""Tying in T5, BART and their relatives, whose encoder and decoder share the embedding too."""

from mlxkernels.core.errors import MergeError
from mlxkernels.merging import heads, tying
from mlxkernels.merging.layout import Layout
from mlxkernels.merging.tying import Tying
from mlxkernels.merging.updates import Adapter

_SHARED, _ENCODER, _DECODER = "shared", "encoder.embed_tokens", "decoder.embed_tokens"
_HEAD = "lm_head"


def is_in(layout: Layout) -> bool:
    """A checkpoint may store that weight under any of its names."""
    if layout.tensor(_SHARED):
        return True
    has_both_halves = layout.base.config.get("is_encoder_decoder")
    is_stored = layout.tensor(_ENCODER) or layout.tensor(_DECODER)
    return bool(has_both_halves and is_stored) and layout.model_type not in heads.RENAMED


def settle(layout: Layout, adapter: Adapter) -> Tying:
    """Does for these models what `tying.settle` does for the others."""
    was_tied, layout.is_tied = layout.is_tied, False
    stored = _uses(layout, was_tied)
    has_own_head = _HEAD not in stored
    # transformers 5 tells PEFT that every T5 is tied, and transformers 4 does not.
    is_an_untied_t5 = not was_tied and layout.tensor(_HEAD) and layout.model_type.endswith("t5")
    if is_an_untied_t5 and adapter.training.with_tokens:
        raise MergeError(
            "the base's head differs from its embedding, and the adapter does not tell whether "
            "its trainable_token_indices changed both. Merge it with PEFT's merge_and_unload."
        )
    embedding, *copies = filter(None, stored.values())
    saved = [x for x in adapter.whole if layout.spelled(x.name) in stored]
    adapted = [name for name in adapter.training.with_factors if layout.spelled(name) in stored]
    has_copies = tying.differ(saved) or any(x.is_a_copy for x in saved)
    has_factors = bool(adapted) and len(stored) > 1
    is_resized = any(x.value.shape != layout.shapes[embedding] for x in saved)
    can_part = all(stored.values()) and not is_resized and not adapter.training.with_tokens
    if can_part and (has_copies or has_factors or has_own_head):
        return Tying()  # each use has a tensor of its own, which takes its own update
    if has_copies or has_factors:
        cause = (
            f"the adapter trained {saved[0].name} apart from"
            if has_copies
            else f"the adapter's factors for {adapted[0]} change one use of"
        )
        raise MergeError(
            f"{cause} the embedding that the encoder, the decoder and the head share, and this "
            "model's config cannot untie them. Keep the adapter unmerged."
        )
    for name, tensor in stored.items():
        layout.alias(name, tensor or embedding)
    layout.is_tied = not has_own_head
    head = tying.head_for_tokens(layout, adapter) if has_own_head and was_tied else None
    return Tying([embedding, *copies], head_for_tokens=head)


def _uses(layout: Layout, has_tied_head: bool) -> dict[str, str | None]:
    """Each name of the one weight, with the base's tensor of that name if there is one."""
    stored = {name: layout.tensor(name) for name in (_SHARED, _DECODER, _ENCODER, _HEAD)}
    first = next(filter(None, stored.values()))
    uses = {
        name: tensor
        for name, tensor in stored.items()
        if tensor in (None, first) or tying.are_equal(layout, first, str(tensor))
    }
    if not has_tied_head:
        uses.pop(_HEAD, None)
    if _ENCODER not in uses and not uses[_SHARED]:  # each half has its own, as in T5Gemma
        del uses[_SHARED]
    return uses
