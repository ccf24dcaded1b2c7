"""mlx-lm's layers at the sizes of real models, each ready to decode. Their weights are all zero."""

import importlib
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlxkernels.core.arrays import present
from mlxkernels.lm.cache.caches import history_of

TOKENS = 64  # in a round: four whole windows of rollback
_WIDTH = 2560


class Decoder(NamedTuple):
    step: Callable[[], mx.array]  # decodes one token
    cache: Any = None

    def kept(self) -> list[mx.array]:
        """The arrays from the last step that a recurrent cache holds on to."""
        history = history_of(self.cache)
        states = present(getattr(self.cache, "cache", []))
        return states + (history.latest_inputs() if history else [])


def _model_file(name: str) -> Any:
    return importlib.import_module(f"mlx_lm.models.{name}")


def _decoding(layer: nn.Module, cache: Any, takes_mask: bool = True) -> Decoder:
    # A compiled step would copy the graph of lazy weights at every call. These take no memory.
    layer.apply(lambda x: mx.broadcast_to(mx.array(0, mx.bfloat16), x.shape))
    mx.eval(layer.parameters())
    layer.eval()
    x, mask = mx.zeros((1, 1, _WIDTH), mx.bfloat16), {"mask": None} if takes_mask else {}
    return Decoder(lambda: layer(x, cache=cache, **mask), cache)


def _config(**sizes: object) -> Any:
    """Every family names its sizes in its own way, and reads only its own names."""
    epsilons = dict.fromkeys(["rms_norm_eps", "layer_norm_epsilon", "mixer_rms_eps"], 1e-5)
    taps = ["conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim", "short_conv_kernel_size"]
    biases = dict.fromkeys(["use_bias", "mamba_proj_bias", "projectors_bias"], False)
    biases |= dict.fromkeys(["use_conv_bias", "mamba_conv_bias"], True)
    rest = {"hidden_size": _WIDTH, "time_step_limit": (0.0, math.inf)}
    return SimpleNamespace(**epsilons | dict.fromkeys(taps, 4) | biases | rest | sizes)


def _recurrent(path: str, slots: int, *arguments: int, **sizes: object) -> Callable[[int], Decoder]:
    def build(keys: int) -> Decoder:
        file, name = path.split(".")
        layer = getattr(_model_file(file), name)(_config(**sizes), *arguments)
        cache = _model_file("cache").ArraysCache(slots)
        return _decoding(layer, cache, takes_mask=file not in ("mamba", "jamba"))

    return build


def _delta_heads(Hk: int, Hv: int, Dk: int, Dv: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": Hk, "linear_num_value_heads": Hv}
    return heads | {"linear_key_head_dim": Dk, "linear_value_head_dim": Dv}


def _mamba2_heads(H: int, P: int, G: int, N: int) -> dict[str, Any]:
    sizes = dict.fromkeys(["num_heads", "mamba_n_heads", "mamba_num_heads"], H)
    sizes |= dict.fromkeys(["head_dim", "mamba_d_head", "mamba_head_dim"], P)
    sizes |= dict.fromkeys(["ssm_state_size", "mamba_d_state"], N)
    return sizes | {"n_groups": G, "mamba_n_groups": G, "mamba_d_ssm": H * P}


_KDA: dict[str, Any] = {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
_MAMBA: dict[str, Any] = {"state_size": 16, "intermediate_size": 5120, "time_step_rank": 160}

RECURRENT = {
    "Qwen3.5 layer": _recurrent("qwen3_5.GatedDeltaNet", 2, **_delta_heads(16, 32, 128, 128)),
    "Qwen3-Next layer": _recurrent(
        "qwen3_next.Qwen3NextGatedDeltaNet", 2, **_delta_heads(16, 32, 128, 128)
    ),
    "OLMo Hybrid layer": _recurrent(
        "olmo_hybrid.GatedDeltaNet",
        4,
        linear_allow_neg_eigval=True,
        **_delta_heads(30, 30, 96, 192),
    ),
    "Kimi Linear layer": _recurrent(
        "kimi_linear.KimiDeltaAttention", 4, 0, linear_attn_config=_KDA
    ),
    "Kimi K3 layer": _recurrent(
        "kimi_k3.KimiK3DeltaAttention", 2, 0, linear_attn_config=_KDA | {"gate_lower_bound": -5.0}
    ),
    "Bailing layer": _recurrent(
        "bailing_moe_v3.BailingKDA",
        4,
        num_attention_heads=32,
        head_dim=128,
        no_kda_lora=True,
        kda_safe_gate=True,
        kda_lower_bound=-5.0,
    ),
    "Mamba-2 layer": _recurrent("mamba2.Mamba2Block", 2, 0, **_mamba2_heads(80, 64, 1, 128)),
    "Falcon-H1 layer": _recurrent(
        "falcon_h1.FalconH1Mixer",
        2,
        mamba_rms_norm=True,
        mamba_norm_before_gate=False,
        mamba_chunk_size=256,
        **_mamba2_heads(32, 128, 1, 256),
    ),
    "Granite layer": _recurrent(
        "granitemoehybrid.GraniteMoeHybridMamba2Mixer", 2, **_mamba2_heads(64, 64, 1, 128)
    ),
    "Nemotron-H layer": _recurrent(
        "nemotron_h.NemotronHMamba2Mixer", 2, **_mamba2_heads(128, 80, 8, 128)
    ),
    "Mamba layer": _recurrent("mamba.MambaBlock", 2, use_bcdt_rms=False, **_MAMBA),
    "Jamba layer": _recurrent(
        "jamba.JambaMambaMixer", 2, mamba_d_state=16, mamba_expand=2, mamba_dt_rank=160
    ),
    "PLaMo 2 layer": _recurrent(
        "plamo2.Mamba",
        2,
        hidden_size_per_head=128,
        mamba_chunk_size=256,
        **_mamba2_heads(32, 128, 1, 64),
    ),
    "LFM2 layer": _recurrent("lfm2.ShortConv", 1, 0, conv_L_cache=3, conv_bias=False),
    "Lightning layer": _recurrent(
        "bailing_hybrid.LinearAttention",
        1,
        0,
        num_attention_heads=16,
        head_dim=128,
        num_hidden_layers=20,
        group_norm_size=4,
        use_qk_norm=True,
        use_qkv_bias=False,
        partial_rotary_factor=0.5,
        rope_theta=1e4,
        rope_scaling=None,
        max_position_embeddings=8192,
    ),
}


def _qwen_attention() -> nn.Module:
    """That of Qwen3.5-4B."""
    config = {"model_type": "qwen3_5", "hidden_size": _WIDTH, "head_dim": 256}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    arguments = _model_file("qwen3_5").TextModelArgs.from_dict(config | heads)
    return _model_file("qwen3_next").Qwen3NextAttention(arguments)


def _quantized_cache(keys: int) -> Any:
    cache = _model_file("cache").QuantizedKVCache(bits=4)
    rows = mx.zeros((1, 4, keys, 256), mx.bfloat16)
    cache.update_and_fetch(rows, rows)
    return cache


def _attention_layer(keys: int) -> Decoder:
    return _decoding(_qwen_attention(), _quantized_cache(keys))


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


ATTENTION = {
    "quantized attention layer": _attention_layer,
    "quantized attention call": _attention_call,
}
