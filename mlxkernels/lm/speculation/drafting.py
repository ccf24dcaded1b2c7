"""Puts our loop of speculation behind mlx-lm's `stream_generate` and its `--draft-model`."""

import importlib
import inspect
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array
from mlxkernels.lm.patching import flags, patch_targets
from mlxkernels.lm.serving import nan_logits
from mlxkernels.lm.speculation import unfinished
from mlxkernels.lm.speculation.load_mtp import load_mtp
from mlxkernels.lm.speculation.mtp_files import NoHead
from mlxkernels.lm.speculation.speculate import speculate

NAMES = ("lookup", "mtp")
_SOURCE, _HEAD = "_mlxkernels_source", "_mlxkernels_head"  # attributes of a loaded model
_PLAIN_PREFILL_STEP = 2048

draft: object = None  # the latest live patch's


class _DraftRequest(NamedTuple):
    """Passes as a draft model through `stream_generate`, which would drop these."""

    draft: object
    progress: Callable[[int, int], None] | None = None
    embeddings: Array | None = None


def drafter_for(model: Any, given: object = None) -> object:
    """The given drafter, or else the patch's. A model's own head is loaded once."""
    chosen = draft if given is None else given
    if not isinstance(chosen, str) or chosen != "mtp":
        return chosen
    attributes = vars(model)
    if _SOURCE not in attributes:
        raise NoHead(
            '[patch] draft="mtp" finds a head only for a model that mlx_lm.load reads under the '
            "patch. For another, pass draft=mk.lm.load_mtp(folder, model)."
        )
    if _HEAD not in attributes:
        source, revision = attributes[_SOURCE]
        attributes[_HEAD] = load_mtp(source, model, revision=revision)
    return attributes[_HEAD]


def _load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loaded, given = stock(*args, **kwargs), patch_targets.arguments_of(stock, *args, **kwargs)
    vars(loaded[0])[_SOURCE] = given["path_or_hf_repo"], given.get("revision")
    return loaded


def _generate_step(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    unfinished.close(kwargs.get("prompt_cache"))
    return nan_logits.checked_steps(stock(*args, **kwargs))


def _speculative_generate_step(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = patch_targets.arguments_of(stock, *args, **kwargs)
    request = given.pop("draft_model")
    request = request if isinstance(request, _DraftRequest) else _DraftRequest(request)
    return speculate(
        **given,
        draft=request.draft,
        prompt_progress_callback=request.progress,
        input_embeddings=request.embeddings,
    )


def _stream_generate(
    stock: Callable[..., Any], *args: Any, **kwargs: Any
) -> Generator[Any, None, None]:
    given = patch_targets.arguments_of(stock, *args, **kwargs)
    options = given.pop("kwargs")
    has_tokens = len(given["prompt"]) > 0  # plain decoding can start from embeddings alone
    if given["draft_model"] is None and draft is not None and has_tokens:
        given["draft_model"] = drafter_for(given["model"])
        options = _as_in_plain_decoding(options)
    if given["draft_model"] is not None:
        options = _with_limited_cache(given["model"], options)
        loop = importlib.import_module("mlx_lm.generate").speculative_generate_step
        if hasattr(loop, "__wrapped__"):  # it is still patched
            progress = options.get("prompt_progress_callback")
            embeddings = options.pop("input_embeddings", None)
            given["draft_model"] = _DraftRequest(given["draft_model"], progress, embeddings)
    for response in stock(**given, **options):
        if response.finish_reason is not None:
            unfinished.close(options.get("prompt_cache"))
        yield response


def _as_in_plain_decoding(given: dict[str, Any]) -> dict[str, Any]:
    """The options of a caller who has not asked for speculation, and expects the same tokens."""
    options = {"prefill_step_size": _PLAIN_PREFILL_STEP, **given}
    count = options.get("num_draft_tokens")
    return options | {"num_draft_tokens": None if isinstance(count, flags.Default) else count}


def _with_limited_cache(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """With a drafter, mlx-lm drops `max_kv_size`."""
    if options.get("prompt_cache") is not None or not options.get("max_kv_size"):
        return options
    make = importlib.import_module("mlx_lm.models.cache").make_prompt_cache
    return options | {"prompt_cache": make(model, options["max_kv_size"])}


def find() -> patch_targets.Site:
    generate, utils = patch_targets.module("generate"), patch_targets.module("utils")
    patch_targets.require_call(generate, "stream_generate", "speculative_generate_step")
    stock = inspect.signature(patch_targets.function_in(generate, "speculative_generate_step"))
    known = {"draft_model", *inspect.signature(speculate).parameters}
    if unknown := stock.parameters.keys() - known:
        raise patch_targets.Changed(f"speculative_generate_step now takes {', '.join(unknown)}")
    changes = [
        *patch_targets.in_place(generate, "speculative_generate_step", _speculative_generate_step),
        *patch_targets.in_place(generate, "stream_generate", _stream_generate),
        *patch_targets.in_place(generate, "generate_step", _generate_step),
        *patch_targets.in_place(utils, "load", _load),
        flags.marking_defaults(generate, "setup_arg_parser"),
    ]
    return patch_targets.Site("speculative decoding runs on mlxkernels.lm.speculate", changes)
