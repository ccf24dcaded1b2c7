"""Ends mlx-lm's server when either of its threads fails. In stock the other goes on for ever."""

import socket
import sys
from collections.abc import Callable
from http.server import ThreadingHTTPServer
from typing import Any

from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching import mlx_lm_private as private

_FAILURE = "_mlxkernels_failure"  # an attribute of a `ResponseGenerator`


class ServerFailed(RuntimeError):
    """The thread that loads the model and generates has died."""


def _raise_any_failure(generator: Any) -> None:
    if (cause := getattr(generator, _FAILURE, None)) is not None:
        raise ServerFailed(f"the server cannot generate: {cause}") from cause


def _serve(
    stock: Callable[..., None],
    host: str,
    port: int,
    response_generator: Any,
    server_class: Any = ThreadingHTTPServer,
    *args: Any,
    **kwargs: Any,
) -> None:
    class WatchingServer(server_class):
        request_queue_size = socket.SOMAXCONN  # with Python's 5, a burst of clients would stall

        def handle_error(self, request: object, client_address: object) -> None:
            """A client that hangs up is no error."""
            if not isinstance(sys.exception(), ConnectionError):
                super().handle_error(request, client_address)

        def service_actions(self) -> None:
            """`serve_forever` calls this twice a second."""
            super().service_actions()
            _raise_any_failure(response_generator)

    try:
        stock(host, port, response_generator, WatchingServer, *args, **kwargs)
    finally:
        response_generator.stop_and_join()


def _generate(stock: Callable[..., None], generator: Any) -> None:
    try:
        stock(generator)
    except Exception as failure:
        setattr(generator, _FAILURE, failure)
        raise


def _join(stock: Callable[..., None], generator: Any) -> None:
    """Of several processes, all but the first wait here."""
    stock(generator)
    _raise_any_failure(generator)


def find() -> patch_targets.Site:
    server = patch_targets.module("server")
    generator = patch_targets.class_in(server, "ResponseGenerator")
    patch_targets.require_call(generator, private.RUN_GENERATE, private.GENERATE)
    changes = [
        *digests.replacing(server, private.RUN_HTTP_SERVER, _serve, "ef1a8635"),
        *patch_targets.in_place(generator, private.GENERATE, _generate),
        *patch_targets.in_place(generator, "join", _join),
    ]
    return patch_targets.Site("a server that cannot work exits with an error", changes)
