"""What the dispatcher sees of the "jax" back end."""

import jax

from mlxkernels import _arrays, _platform, _settings, _tuning
from mlxkernels._arrays import Array
from mlxkernels._call import Call, Choice
from mlxkernels._errors import UnsupportedError
from mlxkernels._math.inputs import extend, operands
from mlxkernels._math.sequence import pad_tokens
from mlxkernels.portable import programs, sharding
from mlxkernels.portable.cpu import native


class Portable:
    def choose(self, call: Call) -> Choice:
        if call.kind == "mlx" and _platform.of_mlx() == "cuda":
            _platform.share_gpu()
            if jax.default_backend() == "cpu":
                raise UnsupportedError("JAX cannot reach the GPU that MLX is using")
        traced = _arrays.is_traced(call.kind, call.arrays)
        if traced and call.kind == "mlx":
            raise UnsupportedError("JAX cannot read arrays inside mx.compile or mx.vmap")
        choice = self._variant(call, traced)
        is_free = call.kind == "mlx" and call.backend is None
        if is_free and choice.variant == "xla" and not (call.is_recurrent or call.cotangents):
            raise UnsupportedError("XLA would copy all keys and values at every call")
        return choice

    def _variant(self, call: Call, traced: bool) -> Choice:
        if (platform := _platform_of(call, traced)) != "cpu":
            return Choice("xla", f"XLA on {platform}")
        if not _settings.native_enabled():
            return Choice("xla", "XLA, because MLXKERNELS_NATIVE=0")
        if getattr(call.options, "is_complex", False):
            return Choice("xla", "XLA, because A is complex")
        if call.cotangents and not call.is_recurrent:
            return Choice("xla", "XLA, for the backward pass")
        if not traced and _is_sharded(call):
            return Choice("xla", "XLA, because the arrays span several devices")
        if not traced and (timed := _tuning.winner("jax", call)) and timed.variant == "xla":
            return Choice("xla", f"XLA, which `mlxkernels tune` found faster at T={timed.tokens}")
        if not native.is_ready(call.kernel_name, traced):
            return Choice("xla", "XLA, because the C++ kernel could not be built")
        return Choice("native", "the C++ kernel for this CPU")

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        traced = call.kind == "jax" and _arrays.is_traced("jax", call.inputs)
        if variant == "native" and not traced:
            op = call.implementation("portable.cpu")
            return op.run(call.kind, call.inputs, call.options, call.cotangents, traced=False)
        if call.is_recurrent and not traced:
            return _run_bucketed(call)
        return _in_xla(call, variant == "native")


def _platform_of(call: Call, traced: bool) -> str:
    if call.kind == "mlx":
        return "cuda" if _platform.of_mlx() == "cuda" else "cpu"
    if call.kind == "jax" and not traced:
        devices = {device for x in _arrays.present(call.inputs) for device in x.devices()}
        return next((device.platform for device in devices if device.platform != "cpu"), "cpu")
    return _platform.default_jax_device().platform


def _is_sharded(call: Call) -> bool:
    return call.kind == "jax" and any(len(x.devices()) > 1 for x in _arrays.present(call.inputs))


def _bucket(length: int) -> int:
    """A length to pad to, so that XLA compiles four programs for each doubling, at most."""
    unit = max(32, 1 << max(0, (length - 1).bit_length() - 3))
    return length if length == 1 else -(-length // unit) * unit


def _in_xla(call: Call, with_native: bool) -> tuple[Array, ...]:
    where = None
    if call.kind == "mlx":
        where = jax.local_devices(backend=_platform_of(call, traced=False))[0]
    moved = call.with_arrays(
        [x if x is None else _arrays.convert(x, "jax", where) for x in call.arrays]
    )
    inputs = sharding.varying_like(moved.inputs, moved.inputs)
    if call.is_recurrent:
        program, static = programs, [call.module, call.options, with_native]
    else:
        program, static = call.implementation("portable"), [call.options, with_native]
    if call.cotangents:
        results = program.backward(inputs, *static, moved.cotangents)
    else:
        results = program.forward(inputs, *static)
    return tuple(_arrays.convert(x, call.kind) for x in results)


def _run_bucketed(call: Call) -> tuple[Array, ...]:
    T, xp = call.inputs[0].shape[1], _arrays.namespace(call.kind)
    arrays = [*extend(xp, call.inputs, _bucket(T))]
    if call.cotangents:
        arrays += pad_tokens(xp, call.cotangents[0], _bucket(T)), *call.cotangents[1:]
    *others, state = _in_xla(call.with_arrays(arrays), with_native=False)
    named = zip(operands(call.inputs) if call.cotangents else ["y"], others, strict=True)
    return *(x if name in call.inputs.shared else x[:, :T] for name, x in named), state


BACKEND = Portable()
