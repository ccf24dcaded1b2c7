"""mlx-lm's layers at the sizes of real models, each ready to decode. Their weights are all zero."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlxkernels.lm.cache.caches import history_of
from mlxkernels.lm.families.table import FAMILIES
from mlxkernels.lm.families.tiny_settings import ALL_OFF

TOKENS = 64  # in a round: four whole windows of rollback
_WIDTH = 2560


class Decoder(NamedTuple):
    step: Callable[[], mx.array]  # decodes one token
    caches: Sequence[Any] = ()

    def kept(self) -> list[mx.array]:
        """The arrays from the last step that a recurrent cache or a plain one holds on to."""
        found: list[Any] = []
        for cache in self.caches:
            history = history_of(cache)
            found += getattr(cache, "cache", []) + (history.latest_inputs() if history else [])
            found += [getattr(cache, name, None) for name in ("keys", "values")]
        return [x for x in found if isinstance(x, mx.array)]


def _model_file(name: str) -> Any:
    return importlib.import_module(f"mlx_lm.models.{name}")


def with_zero_weights(model: nn.Module) -> nn.Module:
    """A compiled step would copy the graph of lazy weights at every call. These take no memory."""

    def zeros(x: mx.array) -> mx.array:
        dtype = x.dtype if x.dtype == mx.uint32 else mx.bfloat16
        return mx.broadcast_to(mx.array(0, dtype), x.shape)

    mx.eval(model.apply(zeros).parameters())
    return model.eval()


def _decoding(layer: nn.Module, cache: Any) -> Decoder:
    with_zero_weights(layer)
    x = mx.zeros((1, 1, _WIDTH), mx.bfloat16)
    mask = {"mask": None} if "mask" in inspect.signature(layer.__call__).parameters else {}
    return Decoder(lambda: layer(x, cache=cache, **mask), [cache])


def _recurrent(model: str, sizes: Mapping[str, object]) -> Decoder:
    """The layer that the patch replaces in this model."""
    family = next(family for family in FAMILIES if family.models[0] == model)
    layer_class = getattr(_model_file(model), family.layer)
    settings = ALL_OFF | _USUAL | dict(sizes)
    config = SimpleNamespace(**settings, linear_attn_config=settings)
    index = [0] if "layer_idx" in inspect.signature(layer_class).parameters else []
    return _decoding(layer_class(config, *index), family.new_cache())


def _delta_heads(Hk: int, Hv: int, Dk: int, Dv: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": Hk, "linear_num_value_heads": Hv}
    return heads | {"linear_key_head_dim": Dk, "linear_value_head_dim": Dv}


def _mamba2_heads(H: int, P: int, G: int, N: int) -> dict[str, Any]:
    sizes = dict.fromkeys(["num_heads", "mamba_n_heads", "mamba_num_heads"], H)
    sizes |= dict.fromkeys(["head_dim", "mamba_d_head", "mamba_head_dim"], P)
    sizes |= dict.fromkeys(["ssm_state_size", "mamba_d_state"], N)
    return sizes | {"n_groups": G, "mamba_n_groups": G, "mamba_d_ssm": H * P}


# Each layer is built from the settings of the patch's tiny layers, with these and its own on top.
_USUAL: dict[str, Any] = {"hidden_size": _WIDTH, "time_step_limit": (0.0, math.inf)}
_USUAL |= {"use_conv_bias": True, "mamba_conv_bias": True}
_KDA = {"num_heads": 32, "num_attention_heads": 32, "head_dim": 128}
_MAMBA = {"state_size": 16, "intermediate_size": 5120, "time_step_rank": 160}
_LIGHTNING = {"num_attention_heads": 16, "head_dim": 128, "group_norm_size": 4}

_LAYERS: dict[str, tuple[str, Mapping[str, object]]] = {
    "Qwen3.5": ("qwen3_5", _delta_heads(16, 32, 128, 128)),
    "Qwen3-Next": ("qwen3_next", _delta_heads(16, 32, 128, 128)),
    "OLMo Hybrid": (
        "olmo_hybrid",
        _delta_heads(30, 30, 96, 192) | {"linear_allow_neg_eigval": True},
    ),
    "Kimi Linear": ("kimi_linear", _KDA),
    "Kimi K3": ("kimi_k3", {**_KDA, "gate_lower_bound": -5.0}),
    "Bailing": ("bailing_moe_v3", _KDA),
    "Mamba-2": ("mamba2", _mamba2_heads(80, 64, 1, 128)),
    "Falcon-H1": ("falcon_h1", _mamba2_heads(32, 128, 1, 256) | {"mamba_rms_norm": True}),
    "Granite": ("granitemoehybrid", _mamba2_heads(64, 64, 1, 128)),
    "Nemotron-H": ("nemotron_h", _mamba2_heads(128, 80, 8, 128)),
    "Mamba": ("mamba", _MAMBA),
    "Jamba": ("jamba", {"mamba_d_state": 16, "mamba_dt_rank": 160}),
    "PLaMo 2": ("plamo2", _mamba2_heads(32, 128, 1, 64) | {"hidden_size_per_head": 128}),
    "LFM2": ("lfm2", {}),
    "Lightning": ("bailing_hybrid", _LIGHTNING | {"use_qk_norm": True}),
}


def _quantized_cache(keys: int) -> Any:
    cache = _model_file("cache").QuantizedKVCache(bits=4)
    rows = mx.zeros((1, 4, keys, 256), mx.bfloat16)
    cache.update_and_fetch(rows, rows)
    return cache


def _attention_layer(keys: int) -> Decoder:
    """That of Qwen3.5-4B."""
    config = {"model_type": "qwen3_5", "hidden_size": _WIDTH, "head_dim": 256}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    arguments = _model_file("qwen3_5").TextModelArgs.from_dict(config | heads)
    layer = _model_file("qwen3_next").Qwen3NextAttention(arguments)
    return _decoding(layer, _quantized_cache(keys))


def _attention_call(keys: int) -> Decoder:
    """The call alone, with one more key at each step, as a cache would hand them over."""
    base, cache = _model_file("base"), _quantized_cache(keys + 2 * TOKENS)
    q = mx.zeros((1, 16, 1, 256), mx.bfloat16)
    stores = iter(
        [
            [tuple(x[:, :, :length] for x in store) for store in (cache.keys, cache.values)]
            for length in range(keys, keys + 2 * TOKENS)
        ]
    )

    def step() -> mx.array:
        queries = q.swapaxes(0, 2)  # an array of its own, since stock scales it in place
        return base.scaled_dot_product_attention(queries, *next(stores), cache, 0.0625, None)

    return Decoder(step)


def builders(keys: int) -> dict[str, Callable[[], Decoder]]:
    """One for each row of the report. Attention starts with so many keys in its cache."""
    found = {f"{title} layer": functools.partial(_recurrent, *x) for title, x in _LAYERS.items()}
    return found | {
        "quantized attention layer": functools.partial(_attention_layer, keys),
        "quantized attention call": functools.partial(_attention_call, keys),
    }
