"""The head for multi-token prediction (MTP) of Qwen3.5 and Qwen3-Next."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache

from mlxkernels.lm.speculation.mtp_files import NoHead

_TARGETS = ("Qwen3_5TextModel", "Qwen3NextModel")


def text_model_of(model: Any) -> Any:
    """The part of a target that has `args`, `model` and any `lm_head`."""
    text = getattr(model, "language_model", model)
    if type(getattr(text, "model", None)).__name__ not in _TARGETS:
        name = getattr(model, "model_type", type(model).__name__)
        raise NoHead(
            f'[load_mtp] Only Qwen3.5 and Qwen3-Next have an MTP head, not {name}. Try "lookup".'
        )
    if getattr(text, "sharding_group", None) is not None or text.model.pipeline_size > 1:
        raise NoHead("[load_mtp] An MTP head cannot draft for a model that is sharded.")
    return text


class MtpHead(nn.Module):
    """Decoder layers with attention. They use the target's embedding and its output head."""

    def __init__(self, model: Any, layers: int = 1) -> None:
        super().__init__()
        text = text_model_of(model)
        args, layer_class = text.args, type(text.model.layers[0])
        self.fc = nn.Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        self.pre_fc_norm_embedding = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        self.layers = [layer_class(args, args.full_attention_interval - 1) for _ in range(layers)]
        self.norm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)

    def __call__(
        self, model: Any, tokens: mx.array, hidden: mx.array, cache: list[Any] | None = None
    ) -> mx.array:
        """The hidden states that predict the tokens after `tokens`, which are `[B, T]`.

        `hidden` holds the target's states after its last norm, each for the token before.
        """
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(tokens))
        x = self.fc(mx.concatenate([embedded, self.pre_fc_norm_hidden(hidden)], axis=-1))
        for layer, own in zip(self.layers, cache or [None] * len(self.layers), strict=True):
            x = layer(x, mask=create_attention_mask(x, own), cache=own)
        return self.norm(x)

    def logits(self, model: Any, hidden: mx.array) -> mx.array:
        text = getattr(model, "language_model", model)
        if text.args.tie_word_embeddings:
            return text.model.embed_tokens.as_linear(hidden)
        return text.lm_head(hidden)

    def make_cache(self) -> list[Any]:
        return [KVCache() for _ in self.layers]

    def require_fit(self, model: Any) -> None:
        width, own = text_model_of(model).args.hidden_size, len(self.norm.weight)
        if width != own:
            raise ValueError(f"[speculate] The MTP head is {own} wide, and the model {width}.")
