"""The fields of a completion request: which the server honours, and which it refuses."""

import argparse
import json
import re
from typing import Any, NoReturn

from mlxkernels.lm.speculation import drafting
from mlxkernels.lm.speculation.drafters import vocabulary_of
from mlxkernels.lm.speculation.row import MOST_FIXED_DRAFTS

# mlx-lm reads these and checks their types.
_CHECKED_BY_MLX_LM = {
    *("model", "adapters", "num_draft_tokens", "stream", "max_tokens", "max_completion_tokens"),
    *("temperature", "top_p", "top_k", "min_p", "xtc_probability", "xtc_threshold", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("repetition_context_size", "presence_context_size", "frequency_context_size"),
    *("logit_bias", "logprobs", "top_logprobs"),
}
# It reads these without a check.
_TYPES: dict[str, type] = {
    "draft_model": str,
    "stop": list,
    "stream_options": dict,
    "response_format": dict,
}
_TEXT_TYPES: dict[str, type] = {"prompt": str}
_CHAT_TYPES: dict[str, type] = {
    "messages": list,
    "tools": list,
    "role_mapping": dict,
    "chat_template_kwargs": dict,
}
# Labels and hints, which cannot change an answer.
_METADATA = {
    *("user", "metadata", "safety_identifier", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# The values that ask for what the server does anyway.
_NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [True],
    "functions": [[]],
    "function_call": ["auto", "none"],
}
_MOST_XTC_THRESHOLD = 0.5
MOST_BYTES = 32 << 20  # of a request
MOST_TEXT_BYTES = 4 << 20  # of all but its images. Tokenizing that holds up the others for seconds


class BadRequest(ValueError):
    """It is answered with this status."""

    status = 400


class TooLarge(BadRequest):
    status = 413


def checked_body(raw: bytes, is_chat: bool) -> dict[str, Any]:
    """A request's fields, in the form in which mlx-lm honours them."""
    try:
        given = json.loads(raw, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The request is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise BadRequest("The request must be a JSON object.")
    body = _normalized(given)
    types = _TYPES | (_CHAT_TYPES if is_chat else _TEXT_TYPES)
    for name, value in body.items():
        _check_field(name, value, types)
    if not body.get(needed := "messages" if is_chat else "prompt"):
        raise BadRequest(f"{needed} is missing or empty.")
    _check_values(body)
    if len(raw) - _image_bytes(body.get("messages", [])) > MOST_TEXT_BYTES:
        raise TooLarge(f"The request has over {MOST_TEXT_BYTES >> 20} MiB besides its images.")
    return body


def schema_of(body: dict[str, Any]) -> dict[str, Any] | None:
    """The JSON schema that a checked body's `response_format` asks for."""
    asked = body.get("response_format", {"type": "text"})
    if (kind := asked.get("type")) == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise BadRequest("response_format must be of the type text, json_object or json_schema.")
    if "tools" in body:
        raise BadRequest("This server does not support response_format together with tools.")
    if kind == "json_object":
        if asked.keys() - {"type"}:
            raise BadRequest("response_format takes a schema only with the type json_schema.")
        return {"type": "object"}
    named = asked.get("json_schema")
    if not isinstance(named, dict) or not isinstance(schema := named.get("schema"), dict):
        raise BadRequest("response_format needs an object as json_schema.schema.")
    return schema


def _image_bytes(messages: list[Any]) -> int:
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    images = [x for x in parts if isinstance(x, dict) and "image" in str(x.get("type"))]
    return len(json.dumps(images))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _normalized(given: dict[str, Any]) -> dict[str, Any]:
    body = {name: value for name, value in given.items() if value is not None}
    if given.get("draft_model", "") is None:  # to mlx-lm, this null is not the default
        body["draft_model"] = ""
    if isinstance(stop := body.get("stop"), str):
        body["stop"] = [stop] if stop else []
    if isinstance(prompt := body.get("prompt"), list) and len(prompt) == 1:
        body["prompt"] = prompt[0]
    if isinstance(options := body.get("stream_options"), dict):
        body["stream_options"] = {"include_usage": False} | options
    if isinstance(count := body.get("top_logprobs"), int) and count > 0:
        body["logprobs"] = True
    for name in ("xtc_probability", "xtc_threshold"):
        if body.get(name) in (0, 1):  # mlx-lm refuses an integer
            body[name] = float(body[name])
    if body.get("tool_choice") == "none" or not body.get("tools"):
        body.pop("tools", None)
        body.pop("parallel_tool_calls", None)
    return body


def _check_field(name: str, value: object, types: dict[str, type]) -> None:
    if name in types:
        if not isinstance(value, types[name]):
            raise BadRequest(f"{name} must be of type {types[name].__name__}.")
    elif name in _NEUTRAL:
        if value not in _NEUTRAL[name]:
            allowed = " or ".join(json.dumps(neutral) for neutral in _NEUTRAL[name])
            raise BadRequest(f"This server supports {name} only as {allowed}.")
    elif name not in _CHECKED_BY_MLX_LM and name not in _METADATA:
        raise BadRequest(f"This server does not support {name} at this endpoint.")


def _check_values(body: dict[str, Any]) -> None:
    if not all(isinstance(word, str) and word for word in body.get("stop", [])):
        raise BadRequest("stop must hold strings that are not empty.")
    if re.search("[\ud800-\udfff]", "".join(body.get("stop", []))):
        raise BadRequest("stop holds half of a surrogate pair.")
    if body.get("stream") and body.get("logprobs"):
        raise BadRequest("This server does not support logprobs together with stream.")
    if isinstance(bias := body.get("logit_bias"), dict) and not all(
        isinstance(value, (int, float, str)) for value in bias.values()
    ):
        raise BadRequest("logit_bias must map tokens to numbers.")
    for tool in body.get("tools", []):
        if not isinstance(tool, dict) or tool.get("type", "function") != "function":
            raise BadRequest("This server supports only tools of the type function.")
        if isinstance(function := tool.get("function", tool), dict) and function.get("strict"):
            raise BadRequest("This server does not support tools with a strict schema.")


def check_sampling(arguments: Any, model: Any) -> None:
    """`arguments` are mlx-lm's `GenerationArguments`. It would fail on these while it generates."""
    sampling, bias = arguments.sampling, arguments.logits.logit_bias or {}
    if arguments.seed is not None and not 0 <= arguments.seed < 2**64:
        raise BadRequest(f"seed is {arguments.seed}; expected 0 to 2**64 - 1.")
    if sampling.xtc_probability and sampling.xtc_threshold > _MOST_XTC_THRESHOLD:
        raise BadRequest(f"xtc_threshold must be at most {_MOST_XTC_THRESHOLD}.")
    top_k = sampling.top_k if sampling.temperature else 0
    if not bias and not top_k:
        return
    size = vocabulary_of(model)
    if top_k >= size:
        raise BadRequest(f"top_k is {top_k}; expected less than the model's {size} tokens.")
    if unknown := [token for token in bias if not 0 <= token < size]:
        raise BadRequest(f"logit_bias has the token {unknown[0]}; expected 0 to {size - 1}.")


def check_drafts(arguments: Any, flags: argparse.Namespace) -> None:
    count = arguments.num_draft_tokens
    if count > MOST_FIXED_DRAFTS:
        raise BadRequest(f"num_draft_tokens must be at most {MOST_FIXED_DRAFTS}.")
    has_drafter = arguments.model.draft is not None or drafting.draft is not None
    if not has_drafter and count not in (0, flags.num_draft_tokens):
        raise BadRequest("num_draft_tokens needs a draft_model, or a server with a drafter.")


def check_chat(request: Any, arguments: Any, tokenizer: Any) -> None:
    """`request` is mlx-lm's `CompletionRequest`."""
    if request.tools and not (tokenizer.has_chat_template and tokenizer.has_tool_calling):
        raise BadRequest("tools were given, but mlx-lm knows no format of this model's tool calls.")
    if request.role_mapping and tokenizer.has_chat_template:
        raise BadRequest("role_mapping is only for a model without a chat template.")
    if arguments.chat_template_kwargs and not tokenizer.has_chat_template:
        raise BadRequest("chat_template_kwargs were given, but this model has no chat template.")
