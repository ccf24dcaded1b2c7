"""Makes mlx-lm's server honour each field of a request, or refuse it with status 400."""

import contextlib
import dataclasses
import functools
import io
import json
import math
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from mlxkernels.core.hardware import is_distributed
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching import mlx_lm_private as private
from mlxkernels.lm.serving import request_fields
from mlxkernels.lm.serving.clients import CLIENT, Client, Processors
from mlxkernels.lm.serving.nan_logits import NanLogits
from mlxkernels.lm.serving.request_fields import MOST_BYTES, BadRequest
from mlxkernels.lm.serving.response_format import Constraint

_TEXT_PATH = "/v1/completions"
_PATHS = (_TEXT_PATH, "/v1/chat/completions", "/chat/completions")
_END = "\U0010ffff"  # no text holds it. As a stop word, it lets out all that comes before it
MOST_WAITING = 256  # requests beyond those that are answered at once
_LINGER_SECONDS = 2.0

_client = ContextVar[Client]("client")  # that of the request which this thread answers
_clients: set[Client] = set()


class _Refusal(Exception):
    """Takes an error of mlx-lm's, and its status, past mlx-lm's own reply."""


def _do_post(stock: Callable[..., None], handler: Any) -> None:
    """mlx-lm reads the checked body in place of the one that came."""
    length = handler.headers.get("Content-Length", "").strip()
    if handler.path not in _PATHS or not length.isdecimal():
        stock(handler)  # which refuses it
        return
    if int(length) > MOST_BYTES:
        _fail(handler, 413, f"The request has over {MOST_BYTES >> 20} MiB.")
        _discard_the_rest(handler.connection)
        return
    try:
        raw = handler.rfile.read(int(length))
        fields = request_fields.checked_body(raw, handler.path != _TEXT_PATH)
        body = json.dumps(fields).encode()
        handler.headers.replace_header("Content-Length", str(len(body)))
        with (
            _as_client(handler, request_fields.schema_of(fields)),
            patch_targets.applied([(handler, "rfile", io.BytesIO(body))]),
        ):
            stock(handler)
        return
    except BadRequest as error:
        status, message = error.status, str(error)
    except _Refusal as refusal:
        status, message = refusal.args
    _fail(handler, status, message)


@contextlib.contextmanager
def _as_client(handler: Any, schema: dict[str, Any] | None) -> Iterator[None]:
    """The ranks of a sharded server must agree on each step, so none watches the connection."""
    client = Client(None if is_distributed() else handler.connection, schema)
    _client.set(client)
    _clients.add(client)
    try:
        if len(_clients) > handler.response_generator.cli_args.decode_concurrency + MOST_WAITING:
            raise _Refusal(503, f"{MOST_WAITING} requests are waiting already. Try again later.")
        yield
    finally:
        client.dismiss()
        _clients.remove(client)


def _fail(handler: Any, status: int, message: str) -> None:
    """By the time of status 500, mlx-lm has begun a reply with 200, which a stream has sent."""
    error = json.dumps({"error": {"message": message}}).encode()
    if status == 500 and handler.stream:
        handler.wfile.write(b"data: " + error + b"\n\n")
        return
    setattr(handler, private.HEADERS_BUFFER, [])
    getattr(handler, private.SET_COMPLETION_HEADERS)(status)
    handler.send_header("Content-Length", str(len(error)))
    handler.end_headers()
    handler.wfile.write(error)


def _discard_the_rest(connection: socket.socket) -> None:
    """A client that is still sending would get a reset in place of the reply."""
    deadline = time.monotonic() + _LINGER_SECONDS
    connection.settimeout(_LINGER_SECONDS)
    with contextlib.suppress(OSError):
        while connection.recv(1 << 20) and time.monotonic() < deadline:
            pass


@contextlib.contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a chat template may raise anything
        raise BadRequest(str(error)) from error


def _validate(stock: Callable[..., None], handler: Any) -> None:
    """mlx-lm 0.32.0 does not catch its own errors here."""
    with _as_bad_request():
        stock(handler)


def _set_headers(stock: Callable[..., None], handler: Any, status_code: int = 200) -> None:
    """mlx-lm answers every exception from its generating thread with 404, while it handles it."""
    error = sys.exception()
    if error is not None and status_code >= 400 and isinstance(handler.rfile, io.BytesIO):
        raise _Refusal(400 if isinstance(error, BadRequest) else status_code, str(error))
    stock(handler, status_code)


def _tokenize(
    stock: Callable[..., Any], generator: Any, tokenizer: Any, request: Any, args: Any
) -> Any:
    """The first place where a request meets its model, and the last where it can be refused."""
    request_fields.check_sampling(args, generator.model_provider.model)
    request_fields.check_drafts(args, generator.cli_args)
    request_fields.check_chat(request, args, tokenizer)
    with _as_bad_request():
        if not tokenizer.has_chat_template:  # or the model would read the `repr` of a list of parts
            patch_targets.module("server").process_message_content(request.messages)
        tokenized = stock(generator, tokenizer, request, args)
    if not tokenized[0]:
        raise BadRequest("The prompt has no tokens.")
    client = getattr(args, CLIENT)
    client.tokenizer = tokenizer
    if client.schema is not None:
        is_thinking = tokenized[3] == "reasoning" and tokenizer.has_thinking
        with _as_bad_request():
            client.constraint = Constraint(tokenizer, client.schema, is_thinking)
    return tokenized


def _processors(stock: Callable[[Any], list[Any]], args: Any) -> Processors:
    constraint = getattr(args, CLIENT).constraint
    return Processors([*stock(args), *([] if constraint is None else [constraint])], args)


def _generate(
    stock: Callable[..., Any],
    generator: Any,
    request: Any,
    generation_args: Any,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, Iterator[Any]]:
    _client.set(client := _client.get(Client(None, None)))
    setattr(generation_args, CLIENT, client)
    context, responses = stock(generator, request, generation_args, *args, **kwargs)
    if client.schema is not None:
        _read_as_json(context, client.tokenizer, generation_args.stop_words)
    responses = _checked(responses, context, client)
    if words := generation_args.stop_words:
        responses = _until_stop(responses, words, drains=is_distributed())
    return context, map(_with_held_back_text, responses)


def _read_as_json(context: Any, tokenizer: Any, stop_words: Sequence[str]) -> None:
    """A marker inside a JSON string starts neither thoughts nor a tool call."""
    states = {x: [(word, x) for word in (*stop_words, _END)] for x in ("normal", "reasoning")}
    if context.initial_state == "reasoning" and tokenizer.has_thinking:
        states["reasoning"].append((tokenizer.think_end, "normal"))
    else:
        context.initial_state = "normal"
    context.text_sm = patch_targets.module("server").TextStateMachine(states)


def _checked(responses: Iterator[Any], context: Any, client: Client) -> Iterator[Any]:
    """Runs in the thread of the request, so that a failure leaves the rest of a batch alone."""
    try:
        for response in responses:
            client.require_presence()
            if math.isnan(response.logprob):
                raise client.error or NanLogits()
            if client.reused is not None:
                context.prompt_cache_count = client.reused
            yield response
    except ConnectionError:
        raise
    except Exception as error:
        raise _Refusal(500, str(error)) from error


def _with_held_back_text(response: Any) -> Any:
    """At the end of a text, mlx-lm drops what might have begun a stop word or a marker."""
    ends = _client.get().tokenizer.eos_token_ids
    if response.finish_reason != "stop" or response.token not in ends:
        return response
    return dataclasses.replace(response, text=response.text + _END, finish_reason=None)


def _text_machine(stock: Callable[..., Any], tokenizer: Any, stop_words: Any = None) -> Any:
    return stock(tokenizer, [*(stop_words or ()), _END])


def _until_stop(responses: Iterator[Any], words: Sequence[str], drains: bool) -> Iterator[Any]:
    """mlx-lm stops only at a word's own tokens. Inside other tokens it drops the word and goes on.

    Several processes cannot break off an unbatched request, so `drains` runs it to its end.
    """
    before, longest = "", max(map(len, words))
    for response in responses:
        text = before + response.text
        if ends := [text.index(word) + len(word) for word in words if word in text]:
            # mlx-lm strips the word, and reports "stop" for responses that just end.
            last = text[len(before) : min(ends)]
            yield dataclasses.replace(response, text=last, finish_reason=None)
            break
        yield response
        before = text[-longest:]
    if drains:
        for _ in responses:
            pass


def _top_logprobs(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """JSON cannot hold the log-probability of a token that is ruled out."""
    possible = [entry for entry in stock(*args, **kwargs) if entry["logprob"] > -math.inf]
    return sorted(possible, key=lambda entry: -entry["logprob"])


def _response(stock: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
    """mlx-lm names no token in `logprobs`, or one of the likeliest as the one that was drawn."""
    top_tokens = kwargs.pop("top_tokens", None)
    response = stock(handler, *args, **kwargs)
    entries = response["choices"][0].get("logprobs", {}).get("content", ())
    for index, entry in enumerate(entries):
        entry["token"] = _client.get().tokenizer.convert_ids_to_tokens(entry["id"])
        entry["top_logprobs"] = top_tokens[index] if top_tokens else []
    return response


def find() -> patch_targets.Site:
    server = patch_targets.module("server")
    handler = patch_targets.class_in(server, "APIHandler")
    generator = patch_targets.class_in(server, "ResponseGenerator")
    patch_targets.require_parameters(
        generator, private.TOKENIZE, ["self", "tokenizer", "request", "args"]
    )
    text_machine = patch_targets.function_in(server, "make_text_state_machine")
    changes = [
        *digests.replacing(handler, "do_POST", _do_post, "9446439e", "9fe7f951"),
        *digests.replacing(handler, "generate_response", _response, "6f2ac67e"),
        *patch_targets.in_place(handler, "validate_model_parameters", _validate),
        *patch_targets.in_place(handler, private.SET_COMPLETION_HEADERS, _set_headers),
        *patch_targets.in_place(generator, private.TOKENIZE, _tokenize),
        *patch_targets.in_place(generator, "generate", _generate),
        *patch_targets.in_place(server, private.FORMAT_TOP_LOGPROBS, _top_logprobs),
        *patch_targets.in_place(server, private.MAKE_LOGITS_PROCESSORS, _processors),
        (server, "make_text_state_machine", functools.partial(_text_machine, text_machine)),
    ]
    return patch_targets.Site("the server honours a request's fields, or refuses them", changes)
