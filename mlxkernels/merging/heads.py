"""What is known of a head that the base does not store, since it is tied to the embedding."""

import re
from collections.abc import Sequence

from mlxkernels.merging.layout import Layout
from mlxkernels.merging.updates import Adapter

# By model type, where a head beside `embed_tokens` or the like is not `lm_head`.
RENAMED = {
    **dict.fromkeys(["whisper", "moonshine"], "proj_out.weight"),
    **dict.fromkeys(["biogpt", "trocr"], "output_projection.weight"),
}
_UNKNOWN = {"flaubert", "kosmos-2", "ultrabert", "xlm", "xlnet"}
# PEFT's task types and transformers' classes that predict no tokens.
_WITHOUT_A_HEAD = re.compile(
    r"_CLS|QUESTION_ANS|FEATURE_EXTRACTION"
    r"|Classification|QuestionAnswering|MultipleChoice|(?<!Head)(?<!Heads)Model\b"
)


def name_beside(layout: Layout, embedding: str, saved: Sequence[str]) -> str | None:
    """The name under which the libraries look for an untied head, or None if that is unknown."""
    if embedding.startswith("language_model."):
        return "language_model.lm_head.weight"
    if embedding.endswith("embed_in.weight"):
        return "embed_out.weight"
    for name in saved:
        if layout.spelled(name) == "lm_head":
            return name
    if layout.model_type in RENAMED:
        return RENAMED[layout.model_type]
    spelled = layout.spelled(embedding)
    is_a_decoder = "." not in spelled or spelled == "decoder.embed_tokens"
    return "lm_head.weight" if is_a_decoder and layout.model_type not in _UNKNOWN else None


def keeps_its_bias(layout: Layout, head: str) -> bool:
    """BERT and its relatives also tie the head's bias, which is stored under another name."""
    biases = [name for name in layout.shapes if layout.spelled(name) == "lm_head.bias"]
    return not biases or head.removesuffix("weight") + "bias" in biases


def is_stored_under_another_name(layout: Layout, embedding: str) -> bool:
    """Whether a tensor outside the layers has the shape of a head, such as RWKV's `head`."""
    return any(
        shape == layout.shapes[embedding]
        and not re.search(r"emb|pos|w[tp]e|lm_head|\.\d+\.", layout.spelled(name))
        for name, shape in layout.shapes.items()
        if name != embedding
    )


def has_own_rows(layout: Layout, adapter: Adapter) -> bool:
    """Whether it has trained tokens or a trained copy of its own."""
    copies = [x.name for x in adapter.whole if x.is_a_copy]
    return "lm_head" in map(layout.spelled, [*adapter.training.with_tokens, *copies])


def took_part_in_training(layout: Layout, adapter: Adapter) -> bool:
    """A classifier or a bare encoder was trained without it."""
    has_factors = "lm_head" in map(layout.spelled, adapter.training.with_factors)
    if adapter.is_mlx or has_factors or has_own_rows(layout, adapter):
        return True
    trained_as = adapter.training.task or str(layout.base.config.get("architectures"))
    return not _WITHOUT_A_HEAD.search(trained_as)
