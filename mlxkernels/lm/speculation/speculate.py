"""`mk.lm.speculate`."""

import array
import contextlib
import importlib
import logging
import math
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.checks import Checker
from mlxkernels.lm.cache import caches
from mlxkernels.lm.speculation import drafters, unfinished
from mlxkernels.lm.speculation.loop import DraftCounts, Quantizer, Sampling, Speculation, Step

_CHECK = Checker("speculate")
MOST_FIXED_DRAFTS = 4096
_EARLIER_TOKENS = "_mlxkernels_tokens"  # an attribute of a cache's first layer

_log = logging.getLogger("mlxkernels")
total = DraftCounts()  # of all answers in this process


def speculate(
    prompt: Array | Sequence[int],
    model: Any,
    *,
    draft: Any = "lookup",
    num_draft_tokens: int | None = None,
    max_tokens: int = 256,
    sampler: Callable[[Any], Any] | None = None,
    logits_processors: Sequence[Callable[[Any, Any], Any]] | None = None,
    prompt_cache: list[Any] | None = None,
    prefill_step_size: int = 512,
    kv_bits: int | None = None,
    kv_group_size: int = 64,
    quantized_kv_start: int = 5000,
    prompt_progress_callback: Callable[[int, int], None] | None = None,
    input_embeddings: Array | None = None,
    stream: Any = None,
) -> Generator[Step, None, None]:
    """Generate as mlx-lm's `generate_step` does, but check several guessed tokens in each step.

    Greedy tokens are plain decoding's, and sampled ones have its distribution. Keywords that are
    not listed here mean what they do in mlx-lm.

    Args:
        prompt: The tokens, at least one.
        model: Any mlx-lm model. A hybrid speculates faster under `mk.patch()`.
        draft: "lookup", a head from `load_mtp`, or a second model with the same tokens.
        num_draft_tokens: The drafts in each step, up to 4,096. By default their number adapts to
            what is accepted and to what a step costs, from 0 to 7.
        prompt_cache: The model's, which a second model's may follow. Once the generator has ended,
            been closed or raised, it holds the prompt and every token that was yielded. Until then
            it cannot be used. An exception during the prefill leaves it without the prompt.

    Yields:
        A token, its log-probabilities, and whether a draft had guessed it.
    """
    tokens = _CHECK.counts("a token", prompt)
    _CHECK.count("the prompt's length", len(tokens), least=1)
    _CHECK.count("prefill_step_size", prefill_step_size, least=1)
    limit = math.inf if max_tokens == -1 else _CHECK.count("max_tokens", max_tokens)
    if num_draft_tokens is not None:
        _CHECK.count("num_draft_tokens", num_draft_tokens, 0, MOST_FIXED_DRAFTS)
    if input_embeddings is not None and len(input_embeddings) != len(tokens):
        raise _CHECK.value_error(
            f"input_embeddings has {len(input_embeddings)} rows; expected {len(tokens)}, one for "
            "each token of the prompt."
        )
    check_draft(_CHECK, draft, ["lookup"])
    unfinished.close(prompt_cache)
    own, others = _split(prompt_cache, model, draft)
    quantize = Quantizer(quantized_kv_start, kv_group_size, kv_bits)
    earlier = remembered(own)
    drafter = _drafter(draft, model, others, earlier, quantize)
    sampling = Sampling(sampler, logits_processors or [])
    run = Speculation(model, own, drafter, sampling, quantize, num_draft_tokens)
    progress = prompt_progress_callback or (lambda done, length: None)
    stream = stream or importlib.import_module("mlx_lm.generate").generation_stream

    def answer() -> Generator[Step, None, None]:
        on_stream, steps = namespace("mlx").stream, run.answer(limit)
        if prompt_cache:
            unfinished.lend(
                prompt_cache, itself, own, others if len(prompt_cache) > len(own) else []
            )
        kept, was_interrupted = 0, True  # `kept` counts the tokens that the caller knows of
        try:
            with on_stream(stream):
                run.prefill(tokens, input_embeddings, prefill_step_size, progress)
                kept = len(tokens)
                step = next(steps, None)
            progress(len(tokens), len(tokens))
            while step is not None:
                kept += 1
                yield step
                with on_stream(stream):  # the caller's own ops stay on the caller's stream
                    step = next(steps, None)
            was_interrupted = False
        except GeneratorExit:
            was_interrupted = False
            raise
        finally:
            if prompt_cache:
                try:
                    with on_stream(stream):
                        run.finish(kept, was_interrupted)
                finally:
                    unfinished.give_back(prompt_cache)
                remember(prompt_cache, [*earlier, *run.tokens])
            _report(run.counts)

    generator = answer()
    itself = weakref.ref(generator)  # or it would not be closed as soon as it is dropped
    return generator


def remember(cache: Sequence[Any], tokens: list[int]) -> None:
    """Notes the tokens that a cache holds, for prompt lookup and for the server's penalties."""
    with contextlib.suppress(AttributeError):  # a layer may have no cache
        setattr(cache[0], _EARLIER_TOKENS, array.array("q", tokens))  # quick to copy


def remembered(cache: Sequence[Any]) -> Sequence[int]:
    return getattr(cache[0], _EARLIER_TOKENS, []) if cache else []


def check_draft(check: Checker, draft: object, names: Sequence[str | None]) -> None:
    """Raises unless this is one of the names, a head or a model."""
    is_name = draft is None or isinstance(draft, str)
    if not (draft in names if is_name else callable(draft) and hasattr(draft, "layers")):
        found = repr(draft) if is_name else f"a {type(draft).__name__}"
        expected = f"{', '.join(map(repr, names))}, a head from mk.lm.load_mtp, or a model"
        raise check.value_error(f"draft is {found}; expected {expected}.")


def _is_model(draft: object) -> bool:
    head = importlib.import_module("mlxkernels.lm.speculation.mtp_head").MtpHead
    return not isinstance(draft, (str, head))


def _split(given: list[Any] | None, model: Any, draft: object) -> tuple[list[Any], list[Any]]:
    """The target's layers and a second model's. mlx-lm counts layers that have no cache too."""
    make = importlib.import_module("mlx_lm.models.cache").make_prompt_cache
    own, others = make(model), make(draft) if _is_model(draft) else []
    if given is None:
        return own, others
    lengths = [len(own), len(own) + len(others), len(model.layers) + len(others)]
    if len(given) not in lengths:
        expected = " or ".join(map(str, sorted(set(lengths[:2]))))
        raise _CHECK.value_error(f"prompt_cache has {len(given)} layers; expected {expected}.")
    fresh, own = own + others, given[: len(own)]
    if others and len(given) > len(own):
        others = given[-len(others) :]
    for like, layer in zip(caches.leaves(fresh), caches.leaves(own + others), strict=False):
        if caches.history_of(like):
            caches.adopt(layer)  # it may have been made before the patch
    return own, others


def _drafter(
    draft: object, model: Any, layers: list[Any], earlier: Sequence[int], quantize: Quantizer
) -> drafters.Drafter:
    if isinstance(draft, str):
        return drafters.Lookup(earlier)
    if _is_model(draft):
        return drafters.SecondModel(draft, layers, quantize.apply)
    return drafters.PredictionHead(draft, model)


def _report(counts: DraftCounts) -> None:
    total.drafted += counts.drafted
    total.accepted += counts.accepted
    _log.info("%s", counts)
