"""The source that MLX generates for a launch, and its translation to C++."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlxkernels.core.arrays import Array

INCLUDE = Path(__file__).parent / "include"

_PARAMETER = re.compile(r"^  (.+) (\w+) \[\[(?:buffer\((\d+)\)|\w+)\]\]", re.MULTILINE)
_INSTANTIATION = re.compile(r"^template \[\[host_name.* decltype\((.+?)\) .*$", re.MULTILINE)
# `threadgroup T x[N];` declares a shared object, while `threadgroup T* p` only points to one.
_SHARED_VARIABLE = re.compile(r"\bthreadgroup\s+([\w:<>, ]+?)\s+(\w+)((?:\s*\[[^;=]*\])*)\s*;")

_END_OF_GPU_FUNCTIONS = "#pragma clang force_cuda_host_device end"  # proxy.h begins them


class Parameter(NamedTuple):
    type: str
    name: str
    buffer: int | None  # None for an attribute such as the thread's position


class Program(NamedTuple):
    """A kernel with its template arguments, exactly as MLX would hand it to Metal."""

    name: str
    source: str

    @property
    def title(self) -> str:
        return f"[metal-sim] {self.name}"

    @property
    def parameters(self) -> list[Parameter]:
        start = self.source.index(f"[[kernel]] void {self.name}(")
        signature = self.source[start : self.source.index(") {\n", start)]
        return [
            Parameter(type_, name, int(index) if index else None)
            for type_, name, index in _PARAMETER.findall(signature)
        ]

    @property
    def flags(self) -> list[str]:
        """Metal is C++17, but the stand-in for tensor ops takes a class as template argument."""
        standard = 20 if "<MetalPerformancePrimitives/" in self.source else 17
        headers = ["-nostdinc", "-isystem", str(INCLUDE), "-include", "sim/prelude.h"]
        return [f"-std=c++{standard}", *headers]

    def as_cpp(self) -> str:
        """The source as C++, with an entry point for the runtime."""
        source, function = self._translated()
        arguments = ", ".join(map(_argument, self.parameters))
        return f"{source}\nvoid sim::kernel_entry() {{ {function}({arguments}); }}\n"

    def as_gpu_kernel(self, attributes: str) -> str:
        """The source as C++, with an entry point that takes the buffers. No two of them overlap."""
        source, function = self._translated()
        buffers = [x for x in self.parameters if x.buffer is not None]
        declared = ", ".join(f"{x.type} __restrict {x.name}" for x in buffers)
        arguments = ", ".join(x.name if x in buffers else _argument(x) for x in self.parameters)
        entry = f'extern "C" __attribute__(({attributes})) void entry({declared})'
        return f"{source}\n{_END_OF_GPU_FUNCTIONS}\n{entry} {{ {function}({arguments}); }}\n"

    def _translated(self) -> tuple[str, str]:
        """The source with its shared variables rewritten, and the name of the kernel's function."""
        found = _INSTANTIATION.search(self.source)
        source = _INSTANTIATION.sub("", self.source)  # clang rejects that line's attributes
        index = itertools.count()
        source = _SHARED_VARIABLE.sub(
            lambda m: f"auto& {m[2]} = sim::shared<{m[1]}{m[3]}, {next(index)}>();", source
        )
        # Nothing else calls it, so no copy of it needs to be compiled.
        return source.replace("[[kernel]]", "static"), found[1] if found else self.name


def _argument(parameter: Parameter) -> str:
    type_, name, buffer = parameter
    if buffer is None:
        return f"sim::{'position' if type_ == 'uint3' else 'attribute'}(sim::Attribute::{name})"
    pointer = f"reinterpret_cast<{type_[:-1]}*>(sim::Bits(sim::buffer({buffer})))"
    return f"*{pointer}" if type_.endswith("&") else pointer


def generate(launch: Callable[..., Any], inputs: Sequence[Array]) -> Program:
    """Asks MLX for the source. Exporting a graph is the one way to get it without a GPU."""
    records: list[dict[str, Any]] = []
    placeholders = [mx.zeros(x.shape, x.dtype) for x in inputs]
    mx.export_function(records.append, lambda *arrays: launch(list(arrays)), *placeholders)
    (record,) = (record for record in records if record.get("name") == "CustomKernel")
    name, source = (value for value in record["arguments"] if isinstance(value, str))
    return Program(name, source)
