"""`mk.lm.speculate`."""

import importlib
import math
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.checks import Checker
from mlxkernels.lm.cache.caches import remember, remembered
from mlxkernels.lm.speculation import unfinished
from mlxkernels.lm.speculation.decoder import Decoder, Quantizer, check_draft
from mlxkernels.lm.speculation.loop import Loop
from mlxkernels.lm.speculation.row import MOST_FIXED_DRAFTS, Row, Step
from mlxkernels.lm.speculation.sampling import Sampling

_CHECK = Checker("speculate")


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
        prompt_cache: The model's, which the drafter's may follow. Once the generator has ended,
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
    decoder = Decoder(model, draft, Quantizer(quantized_kv_start, kv_group_size, kv_bits))
    own, others = decoder.split(_CHECK, prompt_cache)
    earlier, sampling = remembered(own), Sampling(sampler, logits_processors or [])
    row = Row(decoder, (own, others), earlier, tokens, sampling, num_draft_tokens, input_embeddings)
    if prompt_cache:
        row.cached.can_recover = True
        row.drafter.allow_recovery()
    progress = prompt_progress_callback or (lambda done, length: None)
    stream = stream or importlib.import_module("mlx_lm.generate").generation_stream

    def answer() -> Generator[Step, None, None]:
        on_stream, steps = namespace("mlx").stream, _steps_of(row, limit)
        if prompt_cache:
            unfinished.lend(
                prompt_cache, itself, own, others if len(prompt_cache) > len(own) else []
            )
        kept, was_interrupted = 0, True  # `kept` counts the tokens that the caller knows of
        try:
            with on_stream(stream):
                for start in range(0, len(tokens) - 1, prefill_step_size):
                    progress(start, len(tokens))
                    row.prefill(min(start + prefill_step_size, len(tokens) - 1))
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
                        row.finish(kept, was_interrupted)
                finally:
                    unfinished.give_back(prompt_cache)
                remember(prompt_cache, [*earlier, *row.tokens])
            row.counts.report()

    generator = answer()
    itself = weakref.ref(generator)  # or it would not be closed as soon as it is dropped
    return generator


def _steps_of(row: Row, max_tokens: float) -> Iterator[Step]:
    """A single sequence is a batch of one."""
    loop = Loop()
    row.begin_answer(max_tokens)
    loop.add(row)
    while not row.has_ended:
        for _, step in loop.step():
            yield step
    if row.error is not None:
        raise row.error
