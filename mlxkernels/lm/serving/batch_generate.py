"""Runs mlx-lm's `batch_generate` on our loop, when it has a drafter or a quantized cache."""

import importlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

from mlxkernels.core.checks import Checker
from mlxkernels.lm.cache.trimming import is_quantized
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.serving.continuous_batch import ContinuousBatch
from mlxkernels.lm.speculation import drafting
from mlxkernels.lm.speculation.decoder import Decoder, Quantizer, check_draft
from mlxkernels.lm.speculation.row import MOST_FIXED_DRAFTS

_CHECK = Checker("batch_generate")


def _batch_generate(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = patch_targets.arguments_of(stock, *args, **kwargs)
    model, options = given["model"], given.pop("kwargs")
    draft = drafting.drafter_for(model, options.pop("draft_model", None))
    check_draft(_CHECK, draft, [None, *drafting.NAMES])
    quantizer = _quantizer_of(model, options)
    if (count := options.pop("num_draft_tokens", None)) is not None:
        _CHECK.count("num_draft_tokens", count, 0, MOST_FIXED_DRAFTS)
    if count and draft is None:
        raise _CHECK.value_error("num_draft_tokens needs a draft_model, or a patch with a drafter.")
    has_quantized_cache = any(map(is_quantized, filter(None, _each_cache(given))))
    if draft is None and quantizer.bits is None and not has_quantized_cache:
        return stock(**given, **options)

    def batch(model: Any, **options: Any) -> ContinuousBatch:
        return ContinuousBatch(Decoder(model, draft, quantizer), num_draft_tokens=count, **options)

    generate = importlib.import_module("mlx_lm.generate")
    on_our_batch = FunctionType(stock.__code__, vars(generate) | {"BatchGenerator": batch})
    with generate.wired_limit(model, [options.get("stream") or generate.generation_stream]):
        result = on_our_batch(**given, **options)
    # A cache comes back with the layers that it was given, and else with the model's alone.
    own = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)
    for cache, before in zip(result.caches or (), _each_cache(given), strict=False):
        del cache[len(before or own) :]
    return result


def _quantizer_of(model: Any, options: dict[str, Any]) -> Quantizer:
    """It takes its keywords out of the options."""
    start = options.pop("quantized_kv_start", Quantizer().start)
    group_size, bits = options.pop("kv_group_size", None), options.pop("kv_bits", None)
    if bits is None:
        return Quantizer()
    if options.get("max_kv_size") is not None:
        raise _CHECK.value_error(
            "give max_kv_size or kv_bits: mlx-lm cannot quantize such a cache."
        )
    return Quantizer.fitting(model, _CHECK.count("quantized_kv_start", start), group_size, bits)


def _each_cache(given: dict[str, Any]) -> list[Any]:
    return given["prompt_caches"] or [None] * len(given["prompts"])


def find() -> patch_targets.Site:
    generate = patch_targets.module("generate")
    changes = digests.replacing(generate, "batch_generate", _batch_generate, "2c8ea47d")
    return patch_targets.Site("batch_generate speculates, and quantizes its caches", changes)
