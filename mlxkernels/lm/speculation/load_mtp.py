"""`mk.lm.load_mtp`."""

import importlib
import os
from pathlib import Path
from typing import Any

from mlxkernels.core.arrays import namespace
from mlxkernels.lm.speculation import mtp_files
from mlxkernels.lm.speculation.mtp_files import NoHead


def load_mtp(source: str | os.PathLike[str], model: Any, *, revision: str | None = None) -> Any:
    """The multi-token prediction head of a Qwen3.5 or Qwen3-Next, to draft for `model`.

    It takes the model's dtype, and is quantized as the model's own layers are.

    Args:
        source: A folder, a safetensors file or a Hugging Face name. The head may lie among the
            model's shards or in a file of its own, in Hugging Face's layout or in MLX's.
        model: The target, as mlx-lm has loaded it.
        revision: Of a model on the hub.

    Raises:
        ValueError: There is no head, or it does not fit the model.
    """
    heads = importlib.import_module("mlxkernels.lm.speculation.mtp_head")
    text = heads.text_model_of(model)
    weights = mtp_files.read_head(mtp_files.files_of(Path(source), revision))
    if not weights:
        raise NoHead(
            f"[load_mtp] {source} holds no MTP head. mlx-lm drops it when it converts a model, so "
            "take it from the original, such as Qwen/Qwen3.5-4B: name that in mk.lm.load_mtp, or "
            "put its mtp.* weights into this folder as mtp.safetensors."
        )
    layers = {key.split(".")[1] for key in weights if key.startswith("layers.")}
    head, dtype = heads.MtpHead(model, max(len(layers), 1)), text.model.norm.weight.dtype
    mx, nn = namespace("mlx"), importlib.import_module("mlx.nn")
    try:
        nn.quantize(head, class_predicate=lambda path, layer: _as_stored(path, layer, weights))
        head.load_weights(list(weights.items()))
    except ValueError as error:
        raise NoHead(f"[load_mtp] The head in {source} does not fit this model: {error}") from None
    head.set_dtype(dtype)
    like = dict(next(x for x in text.model.layers if not x.is_linear).named_modules())
    nn.quantize(head, class_predicate=lambda path, layer: _as_in_target(path, layer, like))
    head.eval()
    mx.eval(head.parameters())
    return head


def _as_stored(path: str, layer: Any, weights: dict[str, Any]) -> dict[str, Any] | bool:
    """The layout of a weight that is stored quantized, which its shapes tell."""
    if (scales := weights.get(f"{path}.scales")) is None or f"{path}.weight" not in weights:
        return False
    inputs = layer.weight.shape[-1]
    bits, group = 32 * weights[f"{path}.weight"].shape[-1] // inputs, inputs // scales.shape[-1]
    float_mode = "nvfp4" if group == 16 else f"mxfp{bits}"
    mode = "affine" if f"{path}.biases" in weights else float_mode
    return {"bits": bits, "group_size": group, "mode": mode}


def _as_in_target(path: str, layer: Any, like: dict[str, Any]) -> dict[str, Any] | bool:
    """That of the same part of the target's layer. `fc` follows the queries' projection."""
    part = "self_attn.q_proj" if path == "fc" else path.split(".", 2)[-1]
    theirs = like.get(f"{part}.linear", like.get(part))  # an adapter wraps it as `linear`
    if not hasattr(layer, "to_quantized") or not hasattr(theirs, "bits"):
        return False
    return {name: getattr(theirs, name) for name in ("bits", "group_size", "mode")}
