"""Our continuous batch as mlx-lm's server calls it, with a client behind each row."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from mlxkernels.core.arrays import namespace
from mlxkernels.core.hardware import is_distributed
from mlxkernels.lm.patching import flags
from mlxkernels.lm.serving.clients import Client, client_of
from mlxkernels.lm.serving.continuous_batch import ContinuousBatch, Progress, Response
from mlxkernels.lm.serving.nan_logits import NanLogits
from mlxkernels.lm.speculation.decoder import Decoder

_MOST_TOP_LOGPROBS = 16
_log = logging.getLogger("mlxkernels")


class ServerBatch(ContinuousBatch):
    """`arrivals` is the queue of requests that the server has yet to hand over."""

    def __init__(self, decoder: Decoder, arrivals: Any, **options: Any) -> None:
        super().__init__(decoder, **options)
        self._arrivals, self._has_worked = arrivals, False
        self._is_sharded = is_distributed()
        self._clients: dict[int, Client] = {}

    def insert_segments(
        self,
        segments: Sequence[Sequence[Sequence[int]]],
        max_tokens: Sequence[int],
        caches: Sequence[list[Any] | None],
        all_tokens: Sequence[Sequence[int]],
        samplers: Sequence[Any],
        logits_processors: Sequence[Any],
        stop_sequences: Sequence[Any],
    ) -> list[int]:
        """The server hands over one request at a time."""
        request = self.add(segments[0], max_tokens[0], caches[0], all_tokens[0])
        request.sampler, request.processors = samplers[0], logits_processors[0]
        request.matcher = stop_sequences[0].matcher()
        arguments = getattr(request.processors, "arguments", None)
        if not isinstance(count := getattr(arguments, "num_draft_tokens", None), flags.Default):
            request.num_draft_tokens = count
        self._clients[request.uid] = client_of(request.processors)
        return [request.uid]

    def next(self) -> tuple[list[Progress], list[Response]]:
        # mlx-lm looks for new requests twice a second, or after a step that gives nothing.
        if self._has_worked and not self._is_sharded and not self._arrivals.empty():
            self._has_worked = False
            return [], []
        self._has_worked = True
        gone = self.remove([uid for uid, client in self._clients.items() if client.has_left()])
        progress, responses = super().next()
        responses = [*gone, *responses]
        for response in responses:
            if response.logprobs is None:
                _mark_as_failed(response, self._clients[response.uid])
        self._clients = {uid: own for uid, own in self._clients.items() if uid in self._requests}
        for uid, client in self._clients.items():
            client.reused = self._requests[uid].reused
        return progress, responses


def _mark_as_failed(response: Response, client: Client) -> None:
    """mlx-lm's responses have no place for an error. A NaN makes the request's thread look."""
    client.error = response.error or ConnectionAbortedError("the client has left")
    response.logprobs = namespace("mlx").full([_MOST_TOP_LOGPROBS], math.nan)
    if response.error is not None and not isinstance(response.error, NanLogits):
        _log.error("A request has failed.", exc_info=response.error)
