"""The blocks of experts that the patch replaces, and the code in mlx-lm that each stands for."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mlxkernels.lm.patching import mlx_lm_private
from mlxkernels.ops.experts import chosen, router


class Form(NamedTuple):
    """A kind of expert."""

    function: str
    projections: tuple[str, ...]  # any gate, up and down
    # Of its code, by the name within `mlx_lm.models`. A class stands for its `__call__`.
    digests: Mapping[str, str]


GATED = "gate_proj", "up_proj", "down_proj"
_PRODUCT = {"switch_layers.QuantizedSwitchLinear": "907a474d d2815f1b"}
_GLU = _PRODUCT | {"switch_layers.SwitchGLU": "87f58885"}
_SWIGLU = Form(
    chosen.SWIGLU,
    GATED,
    _GLU | {"switch_layers.SwiGLU": "a669608e", "activations.swiglu": "e34dac97"},
)
_CLAMPED = Form(
    chosen.CLAMPED,
    GATED,
    _GLU | {"activations.SwigluOAI": "adcd6057", "activations.swiglu_oai": "c74f1eae"},
)
_RELU2 = Form(chosen.RELU2, ("fc1", "fc2"), _PRODUCT | {"switch_layers.SwitchMLP": "c272017b"})


class Parts(NamedTuple):
    """What one call of a block reads from it."""

    gate: Any
    routing: router.Options
    experts: Any
    shared: Any = None
    shared_gate: Any = None
    latent: tuple[Any, Any] | None = None  # the projections into the experts' width, and back
    clamp: tuple[float, float] = 0.0, 0.0  # the limit and the slope of a clamped SwiGLU


def _qwen3_moe(layer: Any, dtype: str) -> Parts:
    routing = router.Options(layer.top_k, router.SOFTMAX, dtype, layer.norm_topk_prob, True)
    return Parts(layer["gate"], routing, layer["switch_mlp"])


def _qwen3_next(layer: Any, dtype: str) -> Parts:
    routing = router.Options(layer.top_k, router.SOFTMAX, dtype, layer.norm_topk_prob, True)
    shared = layer["shared_expert"], layer["shared_expert_gate"]
    return Parts(layer["gate"], routing, layer["switch_mlp"], *shared)


def _qwen2_moe(layer: Any, dtype: str) -> Parts:
    routing = router.Options(layer.top_k, router.SOFTMAX, dtype, normalises=False)
    shared = layer["shared_expert"], layer["shared_expert_gate"]
    return Parts(layer["gate"], routing, layer["switch_mlp"], *shared)


def _gpt_oss(layer: Any, dtype: str) -> Parts:
    routing = router.Options(layer.num_experts_per_tok, router.LOGITS, dtype, last_wins=True)
    settings = vars(layer["experts"]["activation"])
    clamp = settings[mlx_lm_private.LIMIT], settings[mlx_lm_private.ALPHA]
    return Parts(layer["router"], routing, layer["experts"], clamp=clamp)


def _deepseek(layer: Any, dtype: str) -> Parts:
    gate = layer["gate"]
    routing = router.Options(
        gate.top_k,
        router.SIGMOID,
        normalises=gate.top_k > 1 and gate.norm_topk_prob,
        scale=gate.routed_scaling_factor,
        groups=gate.n_group,
        kept_groups=gate.topk_group if gate.n_group > 1 else 1,
    )
    shared = None if layer.config.n_shared_experts is None else layer["shared_experts"]
    return Parts(gate, routing, layer["switch_mlp"], shared)


def _nemotron_h(layer: Any, dtype: str) -> Parts:
    parts = _deepseek(layer, dtype)
    if layer.moe_latent_size is None:
        return parts
    return parts._replace(latent=(layer["fc1_latent_proj"], layer["fc2_latent_proj"]))


class Block(NamedTuple):
    model: str
    name: str
    form: Form
    parts: Callable[[Any, str], Parts]  # takes the block, and the dtype of its input
    digests: Mapping[str, str]  # of the block, and of all else that it runs in its module


BLOCKS = (
    Block(
        "qwen3_next",
        "Qwen3NextSparseMoeBlock",
        _SWIGLU,
        _qwen3_next,
        {"Qwen3NextSparseMoeBlock": "0df31df7", "Qwen3NextMLP": "6869046e"},
    ),
    Block(
        "qwen3_moe",
        "Qwen3MoeSparseMoeBlock",
        _SWIGLU,
        _qwen3_moe,
        {"Qwen3MoeSparseMoeBlock": "62602a2f"},
    ),
    Block(
        "qwen2_moe",
        "Qwen2MoeSparseMoeBlock",
        _SWIGLU,
        _qwen2_moe,
        {"Qwen2MoeSparseMoeBlock": "d061b4ee", "MLP": "6869046e"},
    ),
    Block(
        "nemotron_h",
        "NemotronHMoE",
        _RELU2,
        _nemotron_h,
        {
            "NemotronHMoE": "652ad333",
            "NemotronHMLP": "b3831480",
            "MoEGate": "fc9f6bd9",
            "group_expert_select": "59650c58",
        },
    ),
    Block(
        "deepseek_v3",
        "DeepseekV3MoE",
        _SWIGLU,
        _deepseek,
        {
            "DeepseekV3MoE": "0275af9b",
            "DeepseekV3MLP": "0a552be6",
            "MoEGate": "fc9f6bd9",
            "group_expert_select": "326bc2ca",
        },
    ),
    Block(
        "glm4_moe",
        "MoE",
        _SWIGLU,
        _deepseek,
        {
            "MoE": "0275af9b",
            "MLP": "0a552be6",
            "MoEGate": "fc9f6bd9",
            "group_expert_select": "326bc2ca",
        },
    ),
    Block(
        "gpt_oss", "MLPBlock", _CLAMPED, _gpt_oss, {"MLPBlock": "862fc261", "mlx_topk": "424ad66a"}
    ),
)
