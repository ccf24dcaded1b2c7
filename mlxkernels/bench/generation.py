"""Runs an mlx-lm model as its users do, and times it. The caller applies any patch."""

import contextlib
import copy
import importlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlxkernels.core.arrays import HostArray, namespace

_STEPS = 8


class Speeds(NamedTuple):
    """In tokens a second."""

    prefill: float  # up to the first new token
    decode: float


def load(name: str) -> tuple[Any, Any]:
    """The model and the tokenizer in a folder, or with a Hugging Face name."""
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise ValueError(f"cannot load the model {name}: there is no such folder.")
    try:
        return importlib.import_module("mlx_lm").load(name)
    except Exception as error:  # the hub, the file system and mlx-lm each have their own types
        raise ValueError(f"cannot load the model {name}: {error}") from error


def wired(model: Any) -> contextlib.AbstractContextManager[None]:
    """Keeps the weights in a Mac's memory, as `mlx_lm.generate` does and its bare loop does not."""
    return importlib.import_module("mlx_lm.generate").wired_limit(model)


def _new_cache(model: Any) -> Any:
    return importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)


def next_logits(model: Any, tokens: Sequence[int], cache: Any) -> HostArray:
    mx = namespace("mlx")
    return np.array(model(mx.array([tokens]), cache=cache)[0, -1].astype(mx.float32))


def last_logits(model: Any, prompt: Sequence[int]) -> HostArray:
    """As mlx-lm prefills: the last token apart, so that the others need no logits."""
    cache = _new_cache(model)
    if len(prompt) > 1:
        model(namespace("mlx").array([prompt[:-1]]), cache=cache)
    return next_logits(model, prompt[-1:], cache)


def cache_of_length(model: Any, prompt: Sequence[int], length: int) -> Any:
    """A lazy cache of `length` tokens, in which the prompt's keys and values repeat.

    A step takes as long on it as on a real one, whose prefill would take minutes on a CPU.
    """
    mx, cache = namespace("mlx"), _new_cache(model)
    model(mx.array([prompt[:length]]), cache=cache)
    for layer in cache:
        for part in getattr(layer, "caches", [layer]):
            if isinstance(getattr(part, "keys", None), mx.array) and part.offset < length:
                again = mx.arange(length - part.offset) % min(part.offset, part.keys.shape[2])
                part.update_and_fetch(part.keys[:, :, again], part.values[:, :, again])
    return cache


def arrays_in(cache: Any) -> list[Any]:
    leaves = importlib.import_module("mlx.utils").tree_flatten([layer.state for layer in cache])
    return [x for _, x in leaves if isinstance(x, namespace("mlx").array)]


def generate(model: Any, prompt: Sequence[int], steps: int, cache: Any = None) -> Speeds:
    """Greedily, through mlx-lm's own loop. That starts on a token before it yields the last one."""
    mx, loop = namespace("mlx"), importlib.import_module("mlx_lm.generate")
    start = time.perf_counter()
    times = [
        time.perf_counter()
        for _ in loop.generate_step(
            mx.array(prompt), model, max_tokens=steps + 1, prompt_cache=cache
        )
    ]
    mx.synchronize(loop.generation_stream)
    return Speeds(len(prompt) / (times[0] - start), steps / (times[-1] - times[0]))


def seconds_of_a_step(model: Any, rows: int, tokens: int) -> float:
    """With the logits of every token, as in verifying a draft or in decoding a batch."""
    mx, cache, seconds = namespace("mlx"), _new_cache(model), []
    for step in range(_STEPS + 1):
        fed = mx.array(np.arange(rows * tokens).reshape(rows, tokens) + step)
        start = time.perf_counter()
        mx.eval(model(fed, cache=cache))
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:]))


def lora_step(model: Any, tokens: Sequence[int]) -> Callable[[], float]:
    """A step of `lora_trainer` on one row."""
    mx, trainer = namespace("mlx"), importlib.import_module("mlx_lm.tuner.trainer")
    step = lora_trainer(model, trainer.default_loss)
    return lambda: step(mx.array([tokens]), mx.array([[0, len(tokens)]]))


def lora_trainer(model: Any, loss_of: Callable[..., Any]) -> Callable[..., float]:
    """mlx-lm's training step on a copy, at rank 8 on every layer. It gives a batch's loss."""
    mx, nn = namespace("mlx"), importlib.import_module("mlx.nn")
    tuner = importlib.import_module("mlx_lm.tuner")
    model = copy.deepcopy(model)  # the copy shares the weights' memory
    model.freeze()
    tuner.linear_to_lora_layers(
        model, len(model.layers), {"rank": 8, "scale": 20.0, "dropout": 0.0}
    )
    model.train()
    optimizer = importlib.import_module("mlx.optimizers").Adam(1e-5)
    optimizer.init(model.trainable_parameters())
    loss_and_gradients = nn.value_and_grad(model, loss_of)
    state = [model.state, optimizer.state, mx.random.state]

    def step(*batch: Any) -> Any:
        (loss, _), gradients = loss_and_gradients(model, *batch)
        optimizer.update(model, gradients)
        return loss

    compiled = mx.compile(step, inputs=state, outputs=state)

    def run(*batch: Any) -> float:
        loss = compiled(*batch)
        mx.eval(loss, state)
        return loss.item()

    return run
