"""Makes mlx-lm's server honour each field of a request, or refuse it with status 400."""

import contextlib
import dataclasses
import functools
import io
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from mlxkernels.core.arrays import namespace
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching import mlx_lm_private as private
from mlxkernels.lm.serving import nan_logits, request_fields
from mlxkernels.lm.serving.request_fields import BadRequest

_TEXT_PATH = "/v1/completions"
_PATHS = (_TEXT_PATH, "/v1/chat/completions", "/chat/completions")
_END = "\U0010ffff"  # no text holds it. As a stop word, it lets out all that comes before it

_tokenizer = ContextVar[Any]("tokenizer")  # that of the request which this thread answers


class _Refusal(Exception):
    """Takes an error of mlx-lm's, and its status, past mlx-lm's own reply."""


def _do_post(stock: Callable[..., None], handler: Any) -> None:
    """mlx-lm reads the checked body in place of the one that came."""
    length = handler.headers.get("Content-Length", "").strip()
    if handler.path not in _PATHS or not length.isdecimal():
        stock(handler)  # which refuses it
        return
    try:
        raw = handler.rfile.read(int(length))
        body = json.dumps(request_fields.checked_body(raw, handler.path != _TEXT_PATH)).encode()
        handler.headers.replace_header("Content-Length", str(len(body)))
        with patch_targets.applied([(handler, "rfile", io.BytesIO(body))]):
            stock(handler)
        return
    except BadRequest as error:
        status, message = 400, str(error)
    except _Refusal as refusal:
        status, message = refusal.args
    except nan_logits.NanLogits as error:
        status, message = 500, str(error)
    _fail(handler, status, json.dumps({"error": {"message": message}}))


def _fail(handler: Any, status: int, error: str) -> None:
    """By the time of a NaN, mlx-lm has begun a reply with status 200, which a stream has sent."""
    if status == 500 and handler.stream:
        handler.wfile.write(f"data: {error}\n\n".encode())
        return
    setattr(handler, private.HEADERS_BUFFER, [])
    getattr(handler, private.SET_COMPLETION_HEADERS)(status)
    handler.end_headers()
    handler.wfile.write(error.encode())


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
    args._mlxkernels_tokenizer = tokenizer  # the server may have loaded another by the reply
    return tokenized


def _generate(
    stock: Callable[..., Any],
    generator: Any,
    request: Any,
    generation_args: Any,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, Iterator[Any]]:
    context, responses = stock(generator, request, generation_args, *args, **kwargs)
    _tokenizer.set(generation_args._mlxkernels_tokenizer)
    responses = nan_logits.checked_responses(responses)
    if words := generation_args.stop_words:
        drains = namespace("mlx").distributed.init().size() > 1
        responses = _until_stop(responses, words, drains)
    return context, map(_with_held_back_text, responses)


def _with_held_back_text(response: Any) -> Any:
    """At the end of a text, mlx-lm drops what might have begun a stop word or a marker."""
    if response.finish_reason != "stop" or response.token not in _tokenizer.get().eos_token_ids:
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
    return sorted(stock(*args, **kwargs), key=lambda entry: -entry["logprob"])


def _response(stock: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
    """mlx-lm names no token in `logprobs`, or one of the likeliest as the one that was drawn."""
    top_tokens = kwargs.pop("top_tokens", None)
    response = stock(handler, *args, **kwargs)
    entries = response["choices"][0].get("logprobs", {}).get("content", ())
    for index, entry in enumerate(entries):
        entry["token"] = _tokenizer.get().convert_ids_to_tokens(entry["id"])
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
        (server, "make_text_state_machine", functools.partial(_text_machine, text_machine)),
    ]
    return patch_targets.Site("the server honours a request's fields, or refuses them", changes)
