"""The process in which `mlxkernels bench host` builds, and never evaluates, Metal's graphs.

Inside `mx.export_function`, `mx.fast.metal_kernel` builds its node on any machine. So with Metal
reported as present, mlx-lm's real launch path and ours can both be timed.
"""

import contextlib
import gc
import importlib
import json
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import mlx.core as mx

import mlxkernels as mk
from mlxkernels.bench import host_layers, host_models
from mlxkernels.bench.host_layers import TOKENS, Decoder
from mlxkernels.core.kernel import STOCK, AnyKernel
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.patching import trial
from mlxkernels.lm.step import compiled, race, recording
from mlxkernels.runtime import autotune, first_use

# Nodes that only describe their input anew, and launch nothing.
_VIEWS = {"Broadcast", "Copy", "CustomTransforms", "Depends", "ExpandDims", "Flatten", "Reshape"}
_VIEWS |= {"Slice", "Split", "Squeeze", "StopGradient", "Transpose", "Unflatten"}
_EARLIER_TOKENS = 16  # by then a model's step is compiled


def _count_launches(arrays: list[mx.array]) -> int:
    return sum(name not in _VIEWS for name in compiled.primitives_of(arrays))


def _launches_of_a_token(decoder: Decoder) -> int:
    """The graph of the first tokens also holds the weights, so the next token's is what it adds."""
    earlier = [decoder.step() for _ in range(_EARLIER_TOKENS)]
    return _count_launches([*earlier, decoder.step()]) - _count_launches(earlier)


def _microseconds_of_a_token(decoder: Decoder) -> float:
    """The mean over some tokens, after as many that warm up."""
    seconds = []
    gc.collect()  # or some token would pay for all that building the model has left
    for _ in range(2 * TOKENS):
        start = time.perf_counter()
        y = decoder.step()
        seconds.append(time.perf_counter() - start)
        # An evaluation would now free the token's graph. Overwriting what it led to does the same.
        for x in [y, *decoder.kept()]:
            x[:] = 0
    return statistics.mean(seconds[TOKENS:]) * 1e6


def _measure(name: str, build: Callable[[], Decoder], rounds: int) -> dict[str, Any]:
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


def _stock_row(kernels: list[AnyKernel], *rest: object) -> AnyKernel | None:
    """The winner of a race on a chip where mlx-lm's own code is the faster."""
    return next((kernel for kernel in kernels if kernel.variant == STOCK), None)


def _one_node(x: mx.array, *rest: object, **more: object) -> mx.array:
    """`mx.compile` cannot fuse it with its neighbours."""
    return mx.contiguous(x)


def _dequantizing_node(codes: mx.array, scales: mx.array, *rest: object, **more: Any) -> mx.array:
    shape = *codes.shape[:-1], scales.shape[-1] * more["group_size"]
    inputs = [x for x in (codes, *rest, *more.values()) if isinstance(x, mx.array)]
    return mx.contiguous(mx.broadcast_to(mx.depends([scales], inputs)[0][..., :1], shape))


def _attention_node(q: mx.array, *others: mx.array, **more: object) -> mx.array:
    mask = [x for x in more.values() if isinstance(x, mx.array)]
    return mx.contiguous(mx.depends([q], [*others, *mask])[0])


@contextlib.contextmanager
def _as_on_a_mac(stock_wins: bool) -> Iterator[None]:
    """Nothing runs here, so there is nothing to check or to time at first use."""
    probe = mlx_probe()
    # A model decodes outside any trace, so the probe must not see this process's export.
    changes: list[tuple[object, str, object]] = [(probe, "marked", probe.ordinary)]
    changes += [(first_use, "fault", lambda kernel, signature: None)]
    changes += [(trial, "require_same", lambda stock, ours: None)]
    changes += [(trial, "require_same_in_depth", lambda *arguments: None)]
    changes += [(autotune, "winner", _stock_row if stock_wins else lambda *arguments: None)]
    way = race.Way.IN_PYTHON if stock_wins else race.Way.FUSED
    changes += [(race.Race, "way_of", lambda *arguments: way)]
    changes += [(recording, "require_same", lambda *arguments: None)]
    if not mx.metal.is_available():
        gpu = mx.Device(mx.gpu)
        changes += [(mx, "default_device", lambda: gpu), (mx.metal, "is_available", lambda: True)]
        changes += [(mx, "default_stream", lambda device: device)]
        # On a GPU each of these is one node. On a CPU MLX would spell it out in a dozen.
        changes += [(mx.fast, name, _one_node) for name in ("rms_norm", "rope")]
        changes += [(mx, "dequantize", _dequantizing_node)]
        changes += [(mx.fast, "scaled_dot_product_attention", _attention_node)]
    with contextlib.ExitStack() as stack:
        for owner, name, value in changes:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


def main(keys: int, handed_back: int, rounds: int) -> None:
    def measure(unused: mx.array) -> mx.array:
        builders = host_models.builders(keys) | host_layers.builders(keys)
        print(json.dumps([_measure(name, build, rounds) for name, build in builders.items()]))
        return unused

    warnings.simplefilter("error", mk.FallbackWarning)  # or stock would be timed against itself
    with _as_on_a_mac(bool(handed_back)):
        importlib.import_module("mlx_lm")
        mx.export_function(lambda record: None, measure, mx.zeros(1))
