"""Continuous batching on our loop, with the methods of mlx-lm's `BatchGenerator`."""

import contextlib
import copy
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from time import perf_counter
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.checks import Checker
from mlxkernels.lm.cache.caches import leaves, remember, remembered
from mlxkernels.lm.serving.prompts import Request
from mlxkernels.lm.speculation.decoder import Decoder
from mlxkernels.lm.speculation.loop import Loop
from mlxkernels.lm.speculation.row import Row
from mlxkernels.lm.speculation.sampling import Sampling

_CHECK = Checker("batch_generate")
_MOST_LEADERS = 16  # the latest prompts, with which a new one is compared


class Progress(NamedTuple):
    uid: int
    progress: tuple[int, int]  # the tokens that have been read, and all that must be
    end_of_segment: bool
    end_of_prompt: bool = False


@dataclass
class Response:
    uid: int
    token: int
    logprobs: Array | None
    finish_reason: str | None = None
    # These come with a request's last response.
    prompt_cache: list[Any] | None = None
    all_tokens: Sequence[int] = ()
    error: Exception | None = None


class ContinuousBatch:
    """A step gives each row one token or more. Between two steps it reads pieces of prompts."""

    def __init__(
        self,
        decoder: Decoder,
        *,
        num_draft_tokens: int | None = None,
        stop_tokens: Sequence[Sequence[int]] | None = None,
        sampler: Callable[..., Array] | None = None,
        logits_processors: Sequence[Any] | None = None,
        completion_batch_size: int = 32,
        prefill_batch_size: int = 8,
        prefill_step_size: int = 2048,
        max_kv_size: int | None = None,
        stream: Any = None,
    ) -> None:
        generate = importlib.import_module("mlx_lm.generate")
        self._decoder, self._max_kv_size, self._loop = decoder, max_kv_size, Loop()
        self._num_draft_tokens, self._sampler = num_draft_tokens, sampler
        self._processors, self._stops = logits_processors or [], generate.StopSequences(stop_tokens)
        self._most_reading = _CHECK.count("prefill_batch_size", prefill_batch_size, least=1)
        self._most_rows = max(completion_batch_size, prefill_batch_size)
        self._prefill_step = _CHECK.count("prefill_step_size", prefill_step_size, least=1)
        self._stream, self._counters = (
            stream or generate.generation_stream,
            generate.BatchCounters(),
        )
        self._requests: dict[int, Request] = {}  # those whose prompts wait longest come first
        self._uids = itertools.count()

    @property
    def prompt_cache_nbytes(self) -> int:
        reading = [layer for x in self._prompts() for layer in leaves(x.layers)]
        return self._loop.nbytes + sum(layer.nbytes for layer in reading)

    @contextlib.contextmanager
    def stats(self) -> Iterator[Any]:
        generate = importlib.import_module("mlx_lm.generate")
        stats, snapshot = generate.BatchStats(), generate.BatchCountersSnapshot
        start = snapshot(**asdict(self._counters))
        yield stats
        stats += snapshot.between(start, snapshot(**asdict(self._counters)))

    def insert(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: Sequence[int],
        caches: Sequence[list[Any] | None] | None = None,
    ) -> list[int]:
        """The caches are not changed."""
        caches = caches or [None] * len(prompts)
        for name, given in (("max_tokens", max_tokens), ("prompt_caches", caches)):
            if len(given) != len(prompts):
                raise _CHECK.value_error(
                    f"{name} has {len(given)} entries; expected {len(prompts)}."
                )
        for prompt, count in zip(prompts, max_tokens, strict=True):
            _CHECK.count("a prompt's length", len(prompt), least=1)
            _CHECK.count("max_tokens", count, least=1)
        return [
            self.add([_CHECK.counts("a token", prompt)], count, copy.deepcopy(cache)).uid
            for prompt, count, cache in zip(prompts, max_tokens, caches, strict=True)
        ]

    def add(
        self,
        segments: Sequence[Sequence[int]],
        max_tokens: int,
        cache: list[Any] | None,
        earlier: Sequence[int] | None = None,
    ) -> Request:
        """A prompt follows `earlier`, the tokens in its cache, if those are known."""
        prompt, reused = [*(earlier or ()), *itertools.chain(*segments)], len(earlier or ())
        ends = itertools.accumulate(map(len, segments), initial=reused)
        stops = sorted({min(end, len(prompt) - 1) for end in ends} - {reused})
        request = Request(
            next(self._uids),
            prompt,
            self._decoder.new_cache(self._max_kv_size) if cache is None else cache,
            reused,
            stops,
            max_tokens,
            self._sampler,
            self._processors,
            self._stops.matcher(),
            self._num_draft_tokens,
            is_whole=cache is None or earlier is not None,
        )
        request.follow(self._prompts()[-_MOST_LEADERS:])
        self._requests[request.uid] = request
        return request

    def next(self) -> tuple[list[Progress], list[Response]]:
        """Both lists are empty only if there is no request."""
        progress, responses = list[Progress](), list[Response]()
        with namespace("mlx").stream(self._stream):
            while self._requests and not progress and not responses:
                began = perf_counter()
                responses = self._decode()
                decoded = perf_counter()
                progress = self._read_prompts()
                responses += self._close_failed()
                self._counters.decode_time += decoded - began
                self._counters.prompt_time += perf_counter() - decoded
        return progress, responses

    def next_generated(self) -> list[Response]:
        responses: list[Response] = []
        while self._requests and not responses:
            responses = self.next()[1]
        for response in responses:
            if response.error is not None:
                raise response.error
        return responses

    def extract_cache(self, uids: Sequence[int]) -> dict[int, tuple[list[Any], list[int]]]:
        """For prompts that have just reached the end of a segment, a cache and its tokens."""
        requests = [self._requests[uid] for uid in uids if uid in self._requests]
        return {x.uid: (copy.deepcopy(x.layers), x.prompt[: x.held]) for x in requests}

    def remove(self, uids: Sequence[int]) -> list[Response]:
        """Ends these requests now. Each response has the cache of what has been read."""
        with namespace("mlx").stream(self._stream):
            return self._close([x for x in self._requests.values() if x.uid in uids])

    def close(self) -> None:
        """It holds nothing that outlasts it."""

    def _prompts(self) -> list[Request]:
        return [request for request in self._requests.values() if not request.is_answering]

    def _decode(self) -> list[Response]:
        answering = {x.row: x for x in self._requests.values() if x.is_answering}
        responses, last = [], {}
        for row, (token, logprobs, _) in self._loop.step():
            request = answering[row]
            responses.append(response := Response(request.uid, token, logprobs))
            if request.matcher.advance(token):
                response.finish_reason, row.end = "stop", len(row.tokens)
            elif row.has_ended:
                response.finish_reason = "length"
            if response.finish_reason:
                last[request] = response
        self._counters.generation_tokens += len(responses)
        self._counters.generation_steps += bool(answering)
        for request, closed in zip(last, self._close(list(last), is_complete=True), strict=True):
            last[request].prompt_cache = closed.prompt_cache
            last[request].all_tokens, last[request].error = closed.all_tokens, closed.error
        return responses + self._close_failed()

    def _read_prompts(self) -> list[Progress]:
        """The prompts take turns, until they have had about one step's worth of tokens."""
        prompts, progress, tokens = self._prompts(), [], 0
        reading = sum(request.row is not None for request in prompts)
        rows = len(self._requests) - len(prompts) + reading
        for request in prompts:
            if request.leader is not None or tokens >= self._prefill_step:
                continue
            if request.row is None:
                if reading >= self._most_reading or rows >= self._most_rows:
                    continue
                reading, rows = reading + 1, rows + 1
            before = request.held
            try:
                request.row = request.row or self._row_for(request)
                progress.append(self._read_piece(request, request.row))
            except Exception as error:  # it fails alone
                request.early_error = error
            tokens += request.held - before
            self._requests[request.uid] = self._requests.pop(request.uid)
        self._counters.prompt_tokens += tokens
        return progress

    def _row_for(self, request: Request) -> Row:
        cache, request.cache = self._decoder.split(_CHECK, request.cache), []
        sampling, known = Sampling(request.sampler, request.processors), request.prompt
        if request.reused:
            sampling.read(namespace("mlx").array(known[: request.reused]))
        earlier = known[: request.reused] if request.is_whole else remembered(cache[0])
        rest = known[request.reused :]
        return Row(self._decoder, cache, earlier, rest, sampling, request.num_draft_tokens)

    def _read_piece(self, request: Request, row: Row) -> Progress:
        last = len(request.prompt) - 1
        if request.stops and request.stops[0] > request.held:
            stop = request.next_stop(self._prefill_step)
            # A cache is quantized where it would be if its prompt came cold and in one segment.
            row.prefill(stop - request.reused, stop % self._prefill_step == 0 or stop == last)
            request.hand_over()
        ends_segment = bool(request.stops) and request.stops[0] <= request.held
        del request.stops[:ends_segment]
        if not request.stops:
            row.begin_answer(request.max_tokens)
            self._loop.add(row)
            request.is_answering = True
        done = len(row.tokens), len(request.prompt) - request.reused
        return Progress(request.uid, done, ends_segment)

    def _close_failed(self) -> list[Response]:
        return self._close([x for x in self._requests.values() if x.error is not None])

    def _close(self, requests: list[Request], is_complete: bool = False) -> list[Response]:
        """The cache of an answer that `is_complete` takes in its last token too."""
        if not requests:
            return []
        self._loop.remove([x.row for x in requests if x.row is not None])
        for request in requests:
            del self._requests[request.uid]
            if request.leader is not None:
                request.leader.followers.remove(request)
        for request in requests:
            for follower in request.followers:
                follower.follow([x for x in self._prompts() if x.uid < follower.uid])
        return [self._last_response(request, is_complete) for request in requests]

    def _last_response(self, request: Request, is_complete: bool) -> Response:
        response, row = Response(request.uid, 0, None, "stop"), request.row
        if row is not None and request.error is None:
            with row.failing_alone():
                row.finish(len(row.tokens) if is_complete else row.cached.held)
                response.all_tokens = request.prompt[: request.reused] + row.tokens
                response.prompt_cache = row.layers
                before = () if request.is_whole else remembered(row.layers)
                remember(response.prompt_cache, [*before, *response.all_tokens])
        if row is not None and self._decoder.draft is not None:
            row.counts.report()
        response.error = request.error
        return response
