"""What the dispatcher sees of the "jax" back end."""

import functools
import os
from typing import Any

import jax

from mlxkernels import _arrays, _platform, _settings
from mlxkernels._arrays import Array
from mlxkernels._call import Call, Choice, load
from mlxkernels._errors import UnsupportedError, warn_once
from mlxkernels.portable.cpu import native


class Portable:
    def choose(self, call: Call) -> Choice:
        if call.kind == "mlx" and _platform.of_mlx() == "cuda":
            # JAX reads this when it first opens the card, and by default takes most of it.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            if jax.default_backend() == "cpu":
                raise UnsupportedError("JAX cannot reach the GPU that MLX is using")
        traced = _arrays.is_traced(call.kind, call.inputs)
        if traced and call.kind == "mlx":
            raise UnsupportedError("JAX cannot read arrays inside mx.compile or mx.vmap")
        if (platform := _platform_of(call, traced)) != "cpu":
            return Choice("xla", f"XLA on {platform}")
        if not _settings.native_enabled():
            return Choice("xla", "XLA, because MLXKERNELS_NATIVE=0")
        if not traced and _is_sharded(call):
            return Choice("xla", "XLA, because the arrays span several devices")
        if failure := native.failure(call.module, traced):
            warn_once(f"[{call.op}] Using XLA in place of the faster C++ kernel: {failure}")
            return Choice("xla", "XLA, because the C++ kernel could not be built")
        return Choice("native", "the C++ kernel for this CPU")

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        if call.kind == "jax" and _arrays.is_traced("jax", call.inputs):
            return _program(call.inputs, call.module, call.options, variant == "native")
        if variant == "native":
            return call.implementation("portable.cpu").direct(call.kind, call.inputs, call.options)
        return _run_bucketed(call)


def _platform_of(call: Call, traced: bool) -> str:
    if call.kind == "mlx":
        return "cuda" if _platform.of_mlx() == "cuda" else "cpu"
    if call.kind == "jax" and not traced:
        devices = {device for x in _arrays.present(call.inputs) for device in x.devices()}
        return next((device.platform for device in devices if device.platform != "cpu"), "cpu")
    return _platform.default_jax_device().platform


def _is_sharded(call: Call) -> bool:
    return call.kind == "jax" and any(len(x.devices()) > 1 for x in _arrays.present(call.inputs))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _program(inputs: Any, module: str, options: Any, with_native: bool) -> tuple[Array, ...]:
    """The op as XLA runs it. The platform is settled only when the program is lowered."""
    on_cpu, elsewhere = (
        functools.partial(load(f"portable.{module}").xla, options=options, platform=platform)
        for platform in ("cpu", "default")
    )

    def in_xla(inputs: Any) -> tuple[Array, ...]:
        return jax.lax.platform_dependent(inputs, cpu=on_cpu, default=elsewhere)

    if not with_native:
        return in_xla(inputs)

    @jax.custom_jvp
    def in_cpp(inputs: Any) -> tuple[Array, ...]:
        kernel = functools.partial(load(f"portable.cpu.{module}").traced, options=options)
        return jax.lax.platform_dependent(inputs, cpu=kernel, default=elsewhere)

    in_cpp.defjvp(functools.partial(jax.jvp, in_xla))
    return in_cpp(inputs)


def _bucket(length: int) -> int:
    """A length to pad to, so that XLA compiles four programs for each doubling, at most."""
    unit = max(32, 1 << max(0, (length - 1).bit_length() - 3))
    return length if length == 1 else -(-length // unit) * unit


def _run_bucketed(call: Call) -> tuple[Array, ...]:
    T = call.inputs[0].shape[1]
    xp = _arrays.namespace(call.kind)
    inputs = call.implementation("portable").extend(xp, call.inputs, _bucket(T))
    where = None
    if call.kind == "mlx":
        where = jax.local_devices(backend=_platform_of(call, traced=False))[0]
    inputs = inputs._make(None if x is None else _arrays.convert(x, "jax", where) for x in inputs)
    results = _program(inputs, call.module, call.options, False)
    y, *states = (_arrays.convert(x, call.kind) for x in results)
    return y[:, :T], *states


BACKEND = Portable()
