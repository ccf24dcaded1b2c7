"""mlx-lm's server: pages for a quantized cache, so that it batches, and unbatched requests."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm.cache.paged import has_pages, require_reads_pages, with_pages
from mlxkernels.lm.patching import digests, flags, patch_targets
from mlxkernels.lm.patching import mlx_lm_private as private
from mlxkernels.lm.speculation import drafting, speculate
from mlxkernels.lm.speculation.mtp_files import NoHead

_FORMATS = {4: "int4", 8: "int8"}
_log = logging.getLogger("mlxkernels")


def _use_pages(model: Any, arguments: Any) -> bool:
    """Makes every new cache of this model a paged one, if the flags and the model allow."""
    bits, group, start = arguments.kv_bits, arguments.kv_group_size, arguments.quantized_kv_start
    if bits not in _FORMATS or not (start == 0 or isinstance(start, flags.Default)):
        return False
    stock = importlib.import_module("mlx_lm.models.cache")
    make_plain = getattr(model, "make_cache", lambda: [stock.KVCache() for _ in model.layers])
    group_size = None if isinstance(group, flags.Default) else group
    options = {"format": _FORMATS[bits], "group_size": group_size}
    if not has_pages(probe := with_pages(make_plain(), options)):
        return False
    try:
        require_reads_pages(model, probe)
    except UnsupportedError as reason:
        _log.info("The KV cache stays mlx-lm's, which is not batched: %s", reason)
        return False
    vars(model)["make_cache"] = lambda: with_pages(make_plain(), options)
    _log.info("The KV cache is in %s pages, from the first token on.", options["format"])
    return True


def _stream_generate(stock: Callable[..., Any], **options: Any) -> Any:
    """Makes a request that is not batched get the answer that it would get in a batch."""
    cache, mx = options["prompt_cache"], namespace("mlx")
    if has_pages(cache):
        options["kv_bits"] = None
    if reused := list(speculate.remembered(cache)):  # mlx-lm would hide it from a penalty
        options["logits_processors"] = [
            functools.partial(_after_prefix, mx.array(reused), processor)
            for processor in options["logits_processors"] or []
        ]
    return stock(**options)


def _after_prefix(
    prefix: Array, processor: Callable[..., Array], tokens: Array, logits: Array
) -> Array:
    return processor(namespace("mlx").concatenate([prefix, tokens]), logits)


def _load(stock: Callable[..., Any], provider: Any, *args: Any, **kwargs: Any) -> Any:
    before, loaded = provider.model_key, stock(provider, *args, **kwargs)
    if provider.model_key == before:
        return loaded
    provider._mlxkernels_has_pages = _use_pages(provider.model, provider.cli_args)
    try:
        if provider.draft_model is None:
            drafting.drafter_for(provider.model)  # a missing head is reported before any answer
    except NoHead:
        provider.reset()  # or the next request would take the model for loaded
        raise
    return loaded


def _serve_one(stock: Callable[..., None], generator: Any, *args: Any) -> None:
    """mlx-lm obeys `--prompt-cache-bytes` only in a batch."""
    stock(generator, *args)
    if generator.cli_args.prompt_cache_bytes is not None:
        generator.prompt_cache.trim_to(n_bytes=generator.cli_args.prompt_cache_bytes)


def _can_batch(stock: object, generator: Any, args: Any) -> bool:
    """Speculation serves one request at a time."""
    own = generator.model_provider
    fits = generator.cli_args.kv_bits is None or getattr(own, "_mlxkernels_has_pages", False)
    return own.is_batchable and args.seed is None and fits and drafting.draft is None


def find() -> patch_targets.Site:
    server = patch_targets.module("server")
    provider = patch_targets.class_in(server, "ModelProvider")
    generator = patch_targets.class_in(server, "ResponseGenerator")
    changes = [
        *digests.replacing(provider, "load", _load, "142c3dc2"),
        *digests.replacing(generator, private.IS_BATCHABLE, _can_batch, "37409b84"),
        *digests.replacing(generator, private.SERVE_SINGLE, _serve_one, "79f1ca06", "d4402924"),
        patch_targets.around(server, "stream_generate", _stream_generate),
        flags.marking_defaults(server, "main"),
    ]
    return patch_targets.Site("the server batches with --kv-bits 4 or 8, on pages", changes)
