"""Whether a transformation such as `mx.compile` or `jax.grad` is tracing. Nothing is evaluated."""

import contextlib
import functools
import io
import sys
import threading
from collections.abc import Iterable, Iterator

from mlxkernels.core.arrays import Array, Kind, namespace, present


def is_traced(kind: Kind, arrays: Iterable[Array | None]) -> bool:
    """Whether a transformation is tracing any of these arrays."""
    if kind == "jax":
        tracer = sys.modules["jax"].core.Tracer
        return any(isinstance(x, tracer) for x in arrays)
    return kind == "mlx" and mlx_probe().is_traced(arrays)


class MlxProbe:
    """MLX has no function for these questions, but a compiled function answers them.

    Given an ordinary array it reuses its graph. Given a traced one it runs its Python body again,
    so that the body becomes part of the outer trace. While MLX runs a backward pass, such as the
    second run of a checkpointed function, it counts every array as traced.
    """

    def __init__(self) -> None:
        mx = self._mx = namespace("mlx")
        self._compiled = mx.compile(self._body)
        self._last_call = threading.local()
        self._lock = threading.RLock()
        self.ordinary = mx.array(0.0)

        # An array that was made in a trace and left behind counts as traced in every later one.
        def leave_an_array_behind(x: Array) -> Array:
            self.marked = -x
            return x

        mx.grad(leave_an_array_behind)(self.ordinary)

    def may_be_tracing(self) -> bool:
        """False only if this thread is outside every transformation."""
        last_call = self._last_call
        last_call.ran_body = False
        self._compiled(self.marked)
        return last_call.ran_body

    def is_traced(self, arrays: Iterable[Array | None]) -> bool:
        if not self.may_be_tracing():
            return False
        (joined,) = self._mx.depends([self.ordinary], [self.ordinary, *present(arrays)])
        with self._lock:
            if self._is_cached():
                return not self._is_cached(joined)
            # Without arguments nothing can be traced, so the user has turned compilation off.
            self._mx.enable_compile()
            try:
                return not self._is_cached(joined)
            finally:
                self._mx.disable_compile()

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Turns `mx.compile` off for a while. On a CPU it would start the C++ compiler."""
        with self._lock:
            was_on = self._is_cached()
            self._mx.disable_compile()
            try:
                yield
            finally:
                if was_on:
                    self._mx.enable_compile()

    def is_shapeless(self) -> bool:
        """Whether the trace must serve any shapes. MLX then broadcasts even between equal ones."""
        graph = io.StringIO()
        self._mx.export_to_dot(graph, *self._mx.broadcast_arrays(self.ordinary, self.ordinary))
        return "Broadcast" in graph.getvalue()

    def _is_cached(self, *arrays: Array) -> bool:
        """It is asked twice, since a thread's first call runs the body whatever it is given."""
        self._compiled(*arrays)
        self._last_call.ran_body = False
        self._compiled(*arrays)
        return not self._last_call.ran_body

    def _body(self, *arrays: Array) -> None:
        self._last_call.ran_body = True


@functools.cache
def mlx_probe() -> MlxProbe:
    return MlxProbe()
