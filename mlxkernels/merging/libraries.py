"""Tells which libraries load a merged model."""

from mlxkernels.core.errors import MergeError
from mlxkernels.merging.plan import Plan

NAMES = "transformers", "mlx-lm"
# mlx-lm's models of these types have no head but the embedding.
_ALWAYS_TIED_IN_MLX_LM = {
    *("afm7", "cohere", "cohere2", "gemma", "gemma2", "gemma3n", "gpt2"),
    *("hunyuan", "lfm2", "lfm2_moe", "lille-130m", "olmo", "phi3small"),
}


def load_failures(plan: Plan, is_quantized: bool) -> dict[str, str]:
    """For each library that will not load the result, the reason and what to do about it.

    It refuses a merge whose untying would leave no library to load it.
    """
    layout, found = plan.layout, {}
    if layout.is_for_mlx_only:
        found["transformers"] = "it has mlx-lm's layout. For that, merge into the original model"
    elif is_quantized and not layout.base.foreign_quantization:
        found["transformers"] = "it has MLX's quantization. For that, merge without --requantize"
    own_head = None if layout.is_tied else layout.tensor("lm_head.weight")
    if own_head and (layout.families & _ALWAYS_TIED_IN_MLX_LM):
        found["mlx-lm"] = f"it has a head of its own, and mlx-lm's {layout.model_type} is tied"
    elif own_head == "lm_head.weight" and layout.model_type == "gemma4":
        found["mlx-lm"] = (
            "it does not find Gemma 4's own head in the original layout. "
            "For that, merge into a base that mlx-lm has converted"
        )
    elif layout.model_type == "gpt_oss" and not layout.is_for_mlx_only and not is_quantized:
        found["mlx-lm"] = (
            "it reads gpt-oss's original layout only in MXFP4. For that, merge into an MXFP4 base "
            "with --requantize, or into a base that mlx-lm has converted"
        )
    if plan.is_untied and len(found) == len(NAMES):
        reasons = " ".join(f"{name} would not: {why}." for name, why in found.items())
        raise MergeError(
            "the adapter trained the head apart from the embedding, and no library would load "
            f"the untied result. {reasons}"
        )
    return found
