"""Stand-ins for a GPU behind each of the two real bindings. Both run a kernel in the simulator."""

import ctypes
import functools
import threading
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import jax
import ml_dtypes
import mlx.core as mx
import numpy as np

from mlxkernels.core import build_cache, hardware
from mlxkernels.core.arrays import Spec, convert, spec_of, to_numpy
from mlxkernels.core.build_cache import Library, Unit
from mlxkernels.portable.cuda import nvrtc
from mlxkernels.portable.cuda.bindings import mlx_kernel, xla_ffi
from mlxkernels.portable.cuda.sim.launching import simulate
from mlxkernels.portable.cuda.source import Program

STREAM = 0x57EA
_NO_BINARY_FOR_GPU = 209
_XLA_DTYPES = {
    1: np.bool_,
    4: np.int32,
    6: np.uint8,
    8: np.uint32,
    10: np.float16,
    11: np.float32,
    16: ml_dtypes.bfloat16,
}


class Launched(NamedTuple):
    title: str
    blocks: tuple[int, ...]
    threads: tuple[int, ...]


class Gpu:
    """What both stand-ins have. `damage` rewrites the text of a kernel whose title it is given."""

    def __init__(self):
        self.architecture, self.launched = 90, []
        self.damage = lambda title, text: text

    @property
    def titles(self):
        return [launch.title for launch in self.launched]

    def run(self, program, inputs, outputs, blocks, threads):
        self.launched.append(Launched(program.title, tuple(blocks), tuple(threads)))
        damaged = program._replace(text=self.damage(program.title, program.text))
        return simulate(damaged, inputs, outputs, np.multiply(blocks, threads), threads)


class MlxGpu(Gpu):
    """Takes the place of MLX's two launchers. Inside `mx.compile` it only adds nodes of zeros.

    A kernel's machine code is its text.
    """

    def install(self, monkeypatch):
        self.programs, self.compiled_by_mlx = {}, []

        def cubin(program, architecture):
            self.programs[program.name] = program
            return program.whole_text.encode()

        monkeypatch.setattr(nvrtc, "missing", lambda: None)
        monkeypatch.setattr(mlx_kernel, "_cubin", cubin)
        monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", self.precompiled_cuda_kernel)
        monkeypatch.setattr(hardware, "mlx_platform", lambda: "cuda")
        monkeypatch.setattr(mx.fast, "cuda_kernel", self.cuda_kernel)
        monkeypatch.setattr(mx, "device_info", self.device_info)
        return self

    def device_info(self):
        major, minor = divmod(self.architecture, 10)
        return {"compute_capability_major": major, "compute_capability_minor": minor}

    def cuda_kernel(self, name, input_names, output_names, source, header):
        title = name.removeprefix("mk_").rpartition("_")[0]
        program = Program(title, header, tuple(input_names), tuple(output_names))
        assert source == program.call
        self.compiled_by_mlx.append(title)
        return self._launcher(program)

    def precompiled_cuda_kernel(
        self, *, name, compiled_source, scalars, ensure_row_contiguous=False, **launch
    ):
        program = self.programs[name]
        assert compiled_source.decode() == program.whole_text
        assert ensure_row_contiguous
        assert scalars == []
        return self._launcher(program)(**launch)

    def _launcher(self, program):
        title = program.title.replace("/", "_")

        def launch(inputs, output_shapes, output_dtypes, grid, threadgroup):
            assert all(isinstance(x, mx.array) for x in inputs)
            zeros = list(map(mx.zeros, output_shapes, output_dtypes))
            blocks = [-(-size // unit) for size, unit in zip(grid, threadgroup, strict=True)]
            try:
                mx.eval(inputs)
            except ValueError:
                self.launched.append(Launched(title, tuple(blocks), tuple(threadgroup)))
                return mx.depends(zeros, inputs)
            given, outputs = list(map(to_numpy, inputs)), list(map(spec_of, zeros))
            found = self.run(program, given, outputs, blocks, threadgroup)
            return [convert(x, "mlx") for x in found]

        return launch


_Text, _Address, _Int = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int
_pointer = ctypes.POINTER


class _Listeners(ctypes.Structure):
    _fields_ = (
        ("load", ctypes.CFUNCTYPE(_Int, _Text)),
        ("find", ctypes.CFUNCTYPE(_Int, _Text, _Text)),
        (
            "launch",
            ctypes.CFUNCTYPE(_Int, _Text, _pointer(_Int), _Int, _Address, _pointer(_Address)),
        ),
        (
            "buffer",
            ctypes.CFUNCTYPE(None, _Address, ctypes.c_int64, _pointer(ctypes.c_int64), _Int),
        ),
        ("handler", _Address),
        ("stream", _Address),
    )


@functools.cache
def _driver():
    """Once it is loaded under this name, the launcher's own `dlopen` finds it."""
    source = Path(__file__).with_name("driver.cpp").read_text()
    unit = Unit("driver", source, ["-std=c++17", "-isystem", jax.ffi.include_dir()])
    (built,) = build_cache.build([Library("a driver", [unit], ["-Wl,-soname,libcuda.so.1"])])
    assert isinstance(built, Path), built
    return build_cache.load(built)


@functools.cache
def _register():
    handler = jax.ffi.pycapsule(_driver().handler_on_a_cpu)
    jax.ffi.register_ffi_target(xla_ffi.TARGET, handler, platform="cpu")


class JaxGpu(Gpu):
    """Takes the place of the driver behind the real launcher. A kernel's image is its text."""

    def __init__(self):
        super().__init__()
        self.refused = ()  # titles of the kernels for which the driver has no code
        self.complaints, self.programs = [], {}
        self._buffers = defaultdict(list)  # of the call that each thread is making

    def install(self, monkeypatch):
        driver, load = _driver(), xla_ffi.load.__wrapped__

        def remember_and_load(program):
            self.programs[program.name] = program
            load(program)

        monkeypatch.setattr(xla_ffi, "load", remember_and_load)
        monkeypatch.setattr(xla_ffi, "PLATFORM", "cpu")
        monkeypatch.setattr(xla_ffi, "_architectures", lambda: {self.architecture})
        monkeypatch.setattr(nvrtc, "missing", lambda: None)
        monkeypatch.setattr(nvrtc, "cubin", lambda text, architecture: text.encode())
        monkeypatch.setattr(hardware, "jax_platform", lambda device: "cuda")
        monkeypatch.setattr(hardware, "jax_gpus", lambda: jax.local_devices(backend="cpu"))
        functions = [lambda image: 0, self._find, self._launch, self._add_buffer]
        callbacks = [
            type_(f) for (_, type_), f in zip(_Listeners._fields_, functions, strict=False)
        ]
        handler = ctypes.cast(xla_ffi.launcher().handler, _Address)
        self._listeners = _Listeners(*callbacks, handler, STREAM)
        driver.listen(ctypes.byref(self._listeners))
        _register()
        return self

    def _find(self, image, name):
        program = self.programs[name.decode()]
        is_there = image.decode() == program.whole_text and program.title not in self.refused
        return 0 if is_there else _NO_BINARY_FOR_GPU

    def _add_buffer(self, address, rank, dims, dtype):
        shape, dtype = tuple(dims[:rank]), np.dtype(_XLA_DTYPES[dtype])
        memory = (ctypes.c_char * (dtype.itemsize * int(np.prod(shape)))).from_address(address)
        self._buffers[threading.get_ident()].append(np.ndarray(shape, dtype, memory))

    def _launch(self, name, sizes, shared_bytes, stream, arguments):
        """The kernel must get XLA's own buffers, in order, on XLA's stream."""
        try:
            program, buffers = (
                self.programs[name.decode()],
                self._buffers.pop(threading.get_ident()),
            )
            assert (stream, shared_bytes) == (STREAM, 0)
            assert len(buffers) == len(program.inputs + program.outputs)
            addresses = [_Address.from_address(x).value for x in arguments[: len(buffers)]]
            assert addresses == [x.ctypes.data for x in buffers]
            inputs, outputs = buffers[: len(program.inputs)], buffers[len(program.inputs) :]
            specs = [Spec(x.shape, x.dtype.name) for x in outputs]
            found = self.run(program, inputs, specs, sizes[:3], sizes[3:6])
            for output, values in zip(outputs, found, strict=True):
                output[...] = values
        except Exception as error:  # it cannot pass through the C++ that called us
            self.complaints.append(error)
            return 1
        return 0
