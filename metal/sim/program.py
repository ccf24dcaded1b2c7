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


class Parameter(NamedTuple):
    type: str
    name: str
    buffer: int | None  # None for an attribute such as the thread's position


class Program(NamedTuple):
    """A kernel with its template arguments, exactly as MLX would hand it to Metal."""

    name: str
    source: str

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
        """The source with shared variables rewritten, and an entry point for the runtime."""
        found = _INSTANTIATION.search(self.source)
        function = found[1] if found else self.name
        source = _INSTANTIATION.sub("", self.source)  # clang rejects that line's attributes
        index = itertools.count()
        source = _SHARED_VARIABLE.sub(
            lambda m: f"auto& {m[2]} = sim::shared<{m[1]}{m[3]}>({next(index)});", source
        )
        arguments = ", ".join(map(_argument, self.parameters))
        return f"{source}\nvoid sim::kernel_entry() {{ {function}({arguments}); }}\n"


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
