"""Ends mlx-lm's server when either of its threads fails. In stock the other goes on for ever."""

import functools
from collections.abc import Callable
from http.server import ThreadingHTTPServer
from typing import Any

from mlxkernels.lm.patching import digests, patch_targets

_FAILURE = "_mlxkernels_failure"  # an attribute of a `ResponseGenerator`


class ServerFailed(RuntimeError):
    """The thread that loads the model and generates has died."""


def _raise_any_failure(generator: Any) -> None:
    if (cause := getattr(generator, _FAILURE, None)) is not None:
        raise ServerFailed(f"the server cannot generate: {cause}") from cause


def _run_http_server(
    stock: Callable[..., None],
    host: str,
    port: int,
    response_generator: Any,
    server_class: Any = ThreadingHTTPServer,
    *args: Any,
    **kwargs: Any,
) -> None:
    class WatchingServer(server_class):
        def service_actions(self) -> None:
            """`serve_forever` calls this twice a second."""
            super().service_actions()
            _raise_any_failure(response_generator)

    try:
        stock(host, port, response_generator, WatchingServer, *args, **kwargs)
    finally:
        response_generator.stop_and_join()


def find() -> patch_targets.Site:
    server = patch_targets.module("server")
    generator = patch_targets.class_in(server, "ResponseGenerator")
    digests.require_source(server, "_run_http_server", "ef1a8635")
    patch_targets.require_call(generator, "_run_generate", "_generate")
    stock_generate, stock_join = (
        patch_targets.function_in(generator, name) for name in ("_generate", "join")
    )

    @functools.wraps(stock_generate)
    def generate(self: Any) -> None:
        try:
            stock_generate(self)
        except Exception as failure:
            setattr(self, _FAILURE, failure)
            raise

    @functools.wraps(stock_join)
    def join(self: Any) -> None:
        """Of several processes, all but the first wait here."""
        stock_join(self)
        _raise_any_failure(self)

    changes = patch_targets.in_place(server, "_run_http_server", _run_http_server)
    changes += [(generator, "_generate", generate), (generator, "join", join)]
    return patch_targets.Site("a server that cannot work exits with an error", changes)
