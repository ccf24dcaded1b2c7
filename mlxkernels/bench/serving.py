"""What rollback costs a whole model's decode step, and what a shared prefix saves."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from mlxkernels import device
from mlxkernels.bench import example
from mlxkernels.bench.generation import last_logits, next_logits
from mlxkernels.bench.harness import Case, Contender, Runner, Settings, Suite, require
from mlxkernels.core.arrays import HostArray, namespace
from mlxkernels.lm import PrefixCache, patch
from mlxkernels.ops.common.samples import relative_error

_DECODE_STEPS = 64
_SHARED = 0.9
_MAX_TOKENS = 16384


def _model(settings: Settings) -> Any:
    require("mlx_lm")
    model = example.small_qwen(*(settings.sizes[name] for name in ("Hk", "Hv", "D")))
    model.set_dtype(getattr(namespace("mlx"), settings.dtype))
    return model


def _cases(settings: Settings) -> list[Case]:
    if max(lengths := settings.tokens or [2048]) > _MAX_TOKENS:
        raise ValueError(f"the serving suite takes up to {_MAX_TOKENS} tokens.")
    model, text = _model(settings), list(example.text().encode())
    tolerance = 1e-3 if settings.dtype == "float32" else 5e-2

    def case(title: str, calls: int, tokens: list[int], builders: dict[str, Any]) -> Case:
        @functools.cache
        def expected() -> HostArray:
            with patch():
                return next_logits(model, tokens, None)

        contenders = [
            Contender(name, name.startswith("ours"), "mlx", build, tolerance)
            for name, build in builders.items()
        ]
        return Case(
            title, 0, calls, 0, 0, 0, lambda got: relative_error(got[0], expected()), contenders
        )

    steps = text[:_DECODE_STEPS]
    contexts: dict[str, Callable[[], Any]] = {
        "ours, with rollback": patch,
        "without rollback": functools.partial(patch, rollback_window=0),
        "stock mlx-lm": contextlib.nullcontext,
    }
    builders = {name: functools.partial(_decoding, model, steps, c) for name, c in contexts.items()}
    cases = [case("decode step", _DECODE_STEPS, steps, builders)]
    for T in lengths:
        stored, shared = text[:T], int(_SHARED * T)
        prompt = stored[:shared] + [255 - token for token in stored[shared:]]
        builders = {
            "ours, 90% shared": functools.partial(_resuming, model, stored, prompt),
            "from cold": functools.partial(_from_cold, model, prompt),
        }
        cases.append(case(f"first token, T={T}", 1, prompt, builders))
    return cases


def _decoding(model: Any, tokens: list[int], context: Callable[[], Any]) -> Runner:
    def run() -> list[HostArray]:
        cache = model.make_cache()
        return [next_logits(model, [token], cache) for token in tokens][-1:]

    return Runner(run, list, context)


def _resuming(model: Any, stored: list[int], prompt: list[int]) -> Runner:
    stores: list[PrefixCache] = []

    @contextlib.contextmanager
    def after_the_stored_prompt() -> Iterator[None]:
        with patch():
            stores[:] = [PrefixCache(model)]
            stores[0].prefill(stored)
            yield

    def run() -> list[HostArray]:
        return [next_logits(model, prompt[-1:], stores[0].prefill(prompt)[0])]

    return Runner(run, list, after_the_stored_prompt)


def _from_cold(model: Any, prompt: list[int]) -> Runner:
    return Runner(lambda: [last_logits(model, prompt)], list, patch)


def _facts(settings: Settings) -> dict[str, Any]:
    """Live memory in a long decode, less the attention layer's keys and values, which must grow."""
    mx, model, steps = namespace("mlx"), _model(settings), settings.sizes["steps"]
    facts, tokens = {}, itertools.cycle(example.text().encode())
    with patch():
        cache = model.make_cache()
        for step in range(1, steps + 1):
            next_logits(model, [next(tokens)], cache)
            if step in (steps // 25, steps // 5, steps):
                device.synchronize()
                device.empty_cache()
                live = mx.get_active_memory() - cache[-1].nbytes
                facts[f"MiB live after {step} steps, less the KV cache"] = live / 2**20
    return facts


SUITE = Suite({"Hk": 16, "Hv": 32, "D": 128, "steps": 20_000}, _cases, _facts)
