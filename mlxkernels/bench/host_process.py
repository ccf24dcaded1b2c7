"""The process in which `mlxkernels bench host` builds, and never evaluates, Metal's graphs.

Inside `mx.export_function`, `mx.fast.metal_kernel` builds its node on any machine. So with Metal
reported as present, mlx-lm's real launch path and ours can both be timed.
"""

import contextlib
import functools
import importlib
import io
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
import mlx.nn as nn

import mlxkernels as mk
from mlxkernels.core.arrays import present
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.rollback.caches import history_of
from mlxkernels.runtime import first_use

_TOKENS = 64  # in a round: four whole windows of rollback
_WIDTH = 2560

# Nodes that only describe their input anew, and launch nothing.
_VIEWS = {"Broadcast", "Copy", "CustomTransforms", "Depends", "ExpandDims", "Flatten", "Reshape"}
_VIEWS |= {"Slice", "Split", "Squeeze", "StopGradient", "Transpose", "Unflatten"}


class _Decoder(NamedTuple):
    step: Callable[[], mx.array]  # decodes one token
    cache: Any = None

    def kept(self) -> list[mx.array]:
        """The arrays from the last step that a recurrent cache holds on to."""
        history = history_of(self.cache)
        states = present(getattr(self.cache, "cache", []))
        return states + (history.latest_inputs() if history else [])


def _model_file(name: str) -> Any:
    return importlib.import_module(f"mlx_lm.models.{name}")


def _decoding(layer: nn.Module, cache: Any) -> _Decoder:
    layer.set_dtype(mx.bfloat16)
    layer.eval()
    x = mx.zeros((1, 1, _WIDTH), mx.bfloat16)
    return _Decoder(lambda: layer(x, None, cache), cache)


def _qwen_config() -> Any:
    """The sizes of Qwen3.5-4B."""
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_attention_heads": 16}
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    config = {"model_type": "qwen3_5", "hidden_size": _WIDTH, "num_key_value_heads": 4}
    return _model_file("qwen3_5").TextModelArgs.from_dict(config | heads | sizes)


def _qwen_layer(keys: int) -> _Decoder:
    layer = _model_file("qwen3_5").GatedDeltaNet(_qwen_config())
    return _decoding(layer, _model_file("cache").ArraysCache(2))


def _kimi_layer(keys: int) -> _Decoder:
    heads = {"num_heads": 32, "head_dim": 128}
    config = mock.Mock(hidden_size=_WIDTH, rms_norm_eps=1e-5, linear_attn_config=heads)
    layer = _model_file("kimi_linear").KimiDeltaAttention(config, 0)
    return _decoding(layer, _model_file("cache").ArraysCache(4))


def _mamba2_layer(keys: int) -> _Decoder:
    """The sizes of Mamba-2-2.7B."""
    sizes = {
        "num_heads": 80,
        "head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 1,
        "conv_kernel": 4,
    }
    rest = {"use_conv_bias": True, "use_bias": False, "time_step_limit": (0.0, float("inf"))}
    config = mock.Mock(hidden_size=_WIDTH, layer_norm_epsilon=1e-5, **sizes, **rest)
    layer = _model_file("mamba2").Mamba2Block(config, 0)
    return _decoding(layer, _model_file("cache").ArraysCache(2))


def _quantized_cache(keys: int) -> Any:
    cache, rows = (
        _model_file("cache").QuantizedKVCache(bits=4),
        mx.zeros((1, 4, keys, 256), mx.bfloat16),
    )
    cache.update_and_fetch(rows, rows)
    return cache


def _attention_layer(keys: int) -> _Decoder:
    layer = _model_file("qwen3_next").Qwen3NextAttention(_qwen_config())
    return _decoding(layer, _quantized_cache(keys))


def _attention_call(keys: int) -> _Decoder:
    """The call alone, with one more key at each step, as a cache would hand them over."""
    base, cache = _model_file("base"), _quantized_cache(keys + 2 * _TOKENS)
    q = mx.zeros((1, 16, 1, 256), mx.bfloat16)
    stores = iter(
        [
            [tuple(x[:, :, :length] for x in store) for store in (cache.keys, cache.values)]
            for length in range(keys, keys + 2 * _TOKENS)
        ]
    )

    def step() -> mx.array:
        queries = q.swapaxes(0, 2)  # an array of its own, since stock scales it in place
        return base.scaled_dot_product_attention(queries, *next(stores), cache, 0.0625, None)

    return _Decoder(step)


_CASES = {
    "Qwen3.5 layer": _qwen_layer,
    "Kimi Linear layer": _kimi_layer,
    "Mamba-2 layer": _mamba2_layer,
    "quantized attention layer": _attention_layer,
    "quantized attention call": _attention_call,
}


def _count_launches(arrays: list[mx.array]) -> int:
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    labels = re.findall(r'label ="(\w+)[^"]*", shape=rectangle', graph.getvalue())
    return sum(label not in _VIEWS for label in labels)


def _launches_of_a_token(decoder: _Decoder) -> int:
    """The graph of the first tokens also holds the weights, so the next token's is what it adds."""
    earlier = [decoder.step(), decoder.step()]
    return _count_launches([*earlier, decoder.step()]) - _count_launches(earlier)


def _microseconds_of_a_token(decoder: _Decoder) -> float:
    """The mean over some tokens, after as many that warm up."""
    seconds = []
    for _ in range(2 * _TOKENS):
        start = time.perf_counter()
        y = decoder.step()
        seconds.append(time.perf_counter() - start)
        # An evaluation would now free the token's graph. Overwriting what it led to does the same.
        for x in [y, *decoder.kept()]:
            x[:] = 0
    return statistics.mean(seconds[_TOKENS:]) * 1e6


def _measure(name: str, build: Callable[[], _Decoder], rounds: int) -> dict[str, Any]:
    """Stock and patched take turns. The round with the median ratio is reported."""
    pairs = []
    for _ in range(rounds):
        stock = _microseconds_of_a_token(build())
        with mk.patch():
            pairs.append((stock, _microseconds_of_a_token(build())))
    stock, patched = sorted(pairs, key=lambda pair: pair[1] / pair[0])[rounds // 2]
    row = {"name": name, "stock_us": stock, "patched_us": patched}
    row["stock_launches"] = _launches_of_a_token(build())
    with mk.patch():
        row["patched_launches"] = _launches_of_a_token(build())
    return row


@contextlib.contextmanager
def _as_on_a_mac() -> Iterator[None]:
    """Nothing runs here, so there is nothing for the check at first use to look at."""
    probe = mlx_probe()
    # A model decodes outside any trace, so the probe must not see this process's export.
    changes: list[tuple[object, str, object]] = [(probe, "marked", probe.ordinary)]
    changes += [(first_use, "fault", lambda kernel, signature: None)]
    if not mx.metal.is_available():
        gpu = mx.Device(mx.gpu)
        changes += [(mx, "default_device", lambda: gpu), (mx.metal, "is_available", lambda: True)]
        # On a GPU each of these is one node. On a CPU MLX would spell it out in a dozen.
        changes += [(mx.fast, name, lambda x, *rest, **more: -x) for name in ("rms_norm", "rope")]
    with contextlib.ExitStack() as stack:
        for owner, name, value in changes:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


def main(keys: int, rounds: int) -> None:
    def measure(unused: mx.array) -> mx.array:
        builders = {name: functools.partial(build, keys) for name, build in _CASES.items()}
        print(json.dumps([_measure(name, build, rounds) for name, build in builders.items()]))
        return unused

    with _as_on_a_mac():
        importlib.import_module("mlx_lm")
        mx.export_function(lambda record: None, measure, mx.zeros(1))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
