"""A step on Metal, as one function of `mx.compile`. It needs no C++ compiler.

A model sees its keys at the cache's whole capacity, with a mask, so the shapes hold until the cache
grows. This module has the functions that the C++ link has for a tape.
"""

import contextlib
import io
import re
from collections.abc import Sequence
from types import SimpleNamespace

from mlxkernels.core import hardware
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.tracing import compiled_apart, mlx_probe
from mlxkernels.lm.cache.paged import PagedLayer
from mlxkernels.lm.step import joins, norms
from mlxkernels.lm.step.errors import NotRecordable
from mlxkernels.lm.step.inputs import Inputs
from mlxkernels.lm.step.recording import Call, graph_of
from mlxkernels.lm.step.stand_ins import StandIns


def suits_device() -> bool:
    """On a CPU, `mx.compile` would start the C++ compiler."""
    return hardware.mlx_platform() == "metal"


def require_plain_keys(cache: Sequence[object]) -> None:
    """Our attention on Metal is launched by the number of keys, so it cannot be compiled in."""
    if any(isinstance(layer, PagedLayer) or hasattr(layer, "bits") for layer in cache):
        raise NotRecordable("its cache is quantized or paged")


def placeholder(shape: Sequence[int], dtype: object) -> Array:
    """What `mx.compile` hands to a function that it traces has no value."""
    mx, given = namespace("mlx"), list[Array]()
    mx.compile(lambda x: given.append(x))(mx.zeros(shape, dtype))
    return given[0]


def write(buffer: Array, rows: Array, places: Array) -> Array:
    """One launch, and in place if nothing else holds the buffer."""
    written: Array = namespace("mlx").put_along_axis(buffer, places[:, None, :, 1:], rows, axis=2)
    return written


def primitives_of(outputs: Sequence[Array]) -> list[str]:
    graph = io.StringIO()
    namespace("mlx").export_to_dot(graph, *outputs)
    return re.findall(r'label ="(\w+)[^"]*", shape=rectangle', graph.getvalue())


class CompiledStep:
    """Without `joined`, the model's graph is compiled as it is."""

    own_bytes = 0

    def __init__(self, joined: Sequence[joins.Join] | None) -> None:
        # MLX may trace again, so the function reads the call that is running.
        running: list[tuple[Call, Inputs]] = []

        def function(*arrays: Array) -> list[Array]:
            (call, step), given = running[0], iter(arrays)
            link = SimpleNamespace(placeholder=lambda *like: next(given), write=write)
            with mlx_probe().muted(), contextlib.ExitStack() as stack:
                stand_ins = StandIns(link, step, shows_keys=bool(step.positions))
                stack.callback(stand_ins.release)
                if joined is not None:
                    stack.enter_context(joins.in_use(joined))
                    stack.enter_context(norms.fused())
                return graph_of(call, stand_ins).outputs

        self._running, self._function = running, compiled_apart(function)

    def fits(self, step: Inputs) -> bool:
        """MLX compares the shapes itself, and would trace again."""
        return True

    def run(self, call: Call, step: Inputs, arrays: Sequence[Array]) -> list[Array]:
        self._running.append((call, step))
        try:
            outputs: list[Array] = self._function(*arrays)
            return outputs
        finally:
            self._running.clear()
