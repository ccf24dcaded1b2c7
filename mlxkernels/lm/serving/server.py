"""Runs mlx-lm's server on our continuous batch, with any drafter, cache format and prefix store."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.cache import prompt_store
from mlxkernels.lm.cache.caches import remembered
from mlxkernels.lm.cache.prefix_folder import PrefixFolder
from mlxkernels.lm.cache.prefix_keys import PrefixKeys
from mlxkernels.lm.patching import digests, flags, patch_targets
from mlxkernels.lm.patching import mlx_lm_private as private
from mlxkernels.lm.serving import generating_thread
from mlxkernels.lm.serving.clients import Client, client_of
from mlxkernels.lm.serving.server_batch import ServerBatch
from mlxkernels.lm.serving.server_caches import quantizer_for
from mlxkernels.lm.speculation import drafting
from mlxkernels.lm.speculation.decoder import Decoder, Quantizer
from mlxkernels.lm.speculation.drafters import vocabulary_of

_QUANTIZER = "_mlxkernels_quantizer"  # an attribute of a `ModelProvider`

folder: PrefixFolder | None = None  # that of `--prompt-cache-dir`


def _decoder_of(provider: Any) -> Decoder:
    draft = drafting.drafter_for(provider.model, provider.draft_model)
    return Decoder(provider.model, draft, getattr(provider, _QUANTIZER, Quantizer()))


def _load(stock: Callable[..., Any], provider: Any, *args: Any, **kwargs: Any) -> Any:
    before, loaded = provider.model_key, stock(provider, *args, **kwargs)
    if provider.model_key == before:
        return loaded
    try:
        setattr(provider, _QUANTIZER, quantizer_for(provider.model, provider.cli_args))
        decoder = _decoder_of(provider)  # a missing head is reported before any answer
    except ValueError:
        provider.reset()  # or the next request would take the model for loaded
        raise
    _cover_spare_tokens(provider.tokenizer, provider.model)
    if (generator := generating_thread.owner.get()) is not None:
        _configure(generator.prompt_cache, decoder, provider.cli_args.prompt_cache_bytes)
    return loaded


def _cover_spare_tokens(tokenizer: Any, model: Any) -> None:
    """mlx-lm's decoder for SentencePiece raises at a token that only the model has."""
    texts = getattr(tokenizer.detokenizer, "tokenmap", None)
    if texts and isinstance(texts[0], bytes):
        texts += [b""] * (vocabulary_of(model) - len(texts))


def _configure(store: Any, decoder: Decoder, max_bytes: int | None) -> None:
    """mlx-lm obeys `--prompt-cache-bytes` only when a request joins a batch."""
    store.max_bytes = sys.maxsize if max_bytes is None else max_bytes
    key = "" if folder is None else PrefixKeys().of(decoder)
    prompt_store.configure(store, prompt_store.Settings(folder, key, decoder.quantizer.start))


def _can_batch(stock: object, generator: Any, args: Any) -> bool:
    """A seed needs MLX's random numbers to itself."""
    return args.seed is None


def _batch(stock: Callable[..., Any], model: Any, **options: Any) -> Any:
    if (generator := generating_thread.owner.get()) is None:
        return stock(model, **options)
    return ServerBatch(_decoder_of(generator.model_provider), generator.requests, **options)


def _stream_generate(stock: Callable[..., Any], **options: Any) -> Any:
    """Makes a request that is not batched get the answer and the cache that it would in a batch."""
    cache, mx = options["prompt_cache"], namespace("mlx")
    if (generator := generating_thread.owner.get()) is not None:
        decoder = _decoder_of(generator.model_provider)
        start, group_size, bits = decoder.quantizer
        options |= {"quantized_kv_start": start, "kv_group_size": group_size, "kv_bits": bits}
        cache += decoder.new_cache()[len(cache) :]
    client = client_of(options["logits_processors"])
    report = options["prompt_progress_callback"]
    options["prompt_progress_callback"] = functools.partial(_while_present, client, report)
    if reused := list(remembered(cache)):  # mlx-lm would hide it from a penalty
        options["logits_processors"] = [
            functools.partial(_after_prefix, mx.array(reused), processor)
            for processor in options["logits_processors"] or []
        ]
    return stock(**options)


def _while_present(client: Client, report: Callable[[int, int], None], done: int, end: int) -> None:
    client.require_presence()
    report(done, end)


def _after_prefix(
    prefix: Array, processor: Callable[..., Array], tokens: Array, logits: Array
) -> Array:
    return processor(namespace("mlx").concatenate([prefix, tokens]), logits)


def find() -> patch_targets.Site:
    server = patch_targets.module("server")
    provider = patch_targets.class_in(server, "ModelProvider")
    generator = patch_targets.class_in(server, "ResponseGenerator")
    digests.require_source(generator, private.GENERATE, "2cfeef43", "5b9b96e8")
    changes = [
        *digests.replacing(provider, "load", _load, "142c3dc2"),
        *digests.replacing(generator, private.IS_BATCHABLE, _can_batch, "37409b84"),
        (server, "BatchGenerator", functools.partial(_batch, server.BatchGenerator)),
        patch_targets.around(server, "stream_generate", _stream_generate),
        flags.marking_defaults(server, "main"),
    ]
    return patch_targets.Site("the server batches with drafts and with --kv-bits", changes)
