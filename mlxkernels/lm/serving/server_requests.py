"""Makes mlx-lm's server honour each field of a request, or refuse it with status 400."""

import contextlib
import dataclasses
import io
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching import mlx_lm_private as private
from mlxkernels.lm.serving import nan_logits, request_fields
from mlxkernels.lm.serving.request_fields import BadRequest

_TEXT_PATH = "/v1/completions"
_PATHS = (_TEXT_PATH, "/v1/chat/completions", "/chat/completions")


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
    except BadRequest as error:
        getattr(handler, private.SET_COMPLETION_HEADERS)(400)
        handler.end_headers()
        handler.wfile.write(json.dumps({"error": str(error)}).encode())
    except nan_logits.NanLogits as error:
        _fail(handler, json.dumps({"error": str(error)}))


def _fail(handler: Any, error: str) -> None:
    """mlx-lm has begun its reply with status 200, which only a stream has sent yet."""
    if not handler.stream:
        getattr(handler, private.HEADERS_BUFFER).clear()
        getattr(handler, private.SET_COMPLETION_HEADERS)(500)
        handler.end_headers()
    handler.wfile.write((f"data: {error}\n\n" if handler.stream else error).encode())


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
    stock(handler, 400 if isinstance(sys.exception(), BadRequest) else status_code)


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
    responses = nan_logits.checked_responses(responses)
    if words := generation_args.stop_words:
        drains = namespace("mlx").distributed.init().size() > 1
        responses = _until_stop(responses, words, drains)
    return context, responses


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


class _TopLogprobs(NamedTuple):
    """It brings the tokenizer along, since the server may have loaded another by the reply."""

    entries: list[dict[str, Any]]
    tokenizer: Any


def _top_logprobs(
    stock: Callable[..., Any], logprobs: Array, top_n: int, tokenizer: Any
) -> _TopLogprobs:
    found = stock(logprobs, top_n, tokenizer)
    return _TopLogprobs(sorted(found, key=lambda entry: -entry["logprob"]), tokenizer)


def _response(stock: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
    """With `top_logprobs`, mlx-lm reports one of the likeliest tokens as the one that was drawn."""
    top_tokens = kwargs.pop("top_tokens", None)
    response = stock(handler, *args, **kwargs)
    if top_tokens:
        entries = response["choices"][0]["logprobs"]["content"]
        for entry, likeliest in zip(entries, top_tokens, strict=True):
            entry["token"] = likeliest.tokenizer.convert_ids_to_tokens(entry["id"])
            entry["top_logprobs"] = likeliest.entries
    return response


def find() -> patch_targets.Site:
    server = patch_targets.module("server")
    handler = patch_targets.class_in(server, "APIHandler")
    generator = patch_targets.class_in(server, "ResponseGenerator")
    patch_targets.require_parameters(
        generator, private.TOKENIZE, ["self", "tokenizer", "request", "args"]
    )
    patch_targets.require_parameters(
        server, private.FORMAT_TOP_LOGPROBS, ["logprobs", "top_n", "tokenizer"]
    )
    changes = [
        *digests.replacing(handler, "do_POST", _do_post, "9446439e", "9fe7f951"),
        *digests.replacing(handler, "generate_response", _response, "6f2ac67e"),
        *patch_targets.in_place(handler, "validate_model_parameters", _validate),
        *patch_targets.in_place(handler, private.SET_COMPLETION_HEADERS, _set_headers),
        *patch_targets.in_place(generator, private.TOKENIZE, _tokenize),
        *patch_targets.in_place(generator, "generate", _generate),
        *patch_targets.in_place(server, private.FORMAT_TOP_LOGPROBS, _top_logprobs),
    ]
    return patch_targets.Site("the server honours a request's fields, or refuses them", changes)
