"""Calls a C++ kernel as an MLX primitive: lazily, on MLX's CPU stream."""

import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import sysconfig
from pathlib import Path
from typing import Any

from mlxkernels.core.arrays import dtype_in, namespace
from mlxkernels.core.build_cache import BuildError, Library, Unit
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.portable.cpu import library
from mlxkernels.portable.cpu.schema import Schema

_MODULE = "mlxkernels_primitive"  # as in NB_MODULE
_NANOBIND = "nanobind>=3.0.1,<3.2"  # those whose internals match the tested releases of MLX
_extension: Any = None


def _library() -> Library:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise BuildError(
            f"Python's headers are not in {python}. Install them: the package is python3-dev on "
            "Debian and Ubuntu, and python3-devel on Fedora."
        )
    try:
        nanobind = Path(importlib.import_module("nanobind").include_dir()).parent
    except ImportError:
        raise BuildError(f'nanobind is not installed. Run: pip install "{_NANOBIND}"') from None
    mlx = Path(namespace("mlx").__file__).parent

    includes = [python, nanobind / "include", nanobind / "ext" / "robin_map" / "include"]
    flags = ["-std=c++20", "-O1", "-DNDEBUG", "-DNB_COMPACT_ASSERTIONS", "-DNB_DOMAIN=mlx"]
    flags += ["-fno-strict-aliasing", *(f"-I{folder}" for folder in includes)]
    headers = [python / "patchlevel.h", *nanobind.glob("include/nanobind/*.h")]
    runtime = Unit(
        "nanobind",
        (nanobind / "src" / "nb_combined.cpp").read_text(),
        [*flags, f"-I{nanobind / 'src'}"],
        [*headers, *nanobind.glob("src/*")],
    )
    own = [Path(__file__).with_suffix(".cpp"), *sorted((library.FOLDER / "tape").glob("*.cpp"))]
    flags += [
        "-O2",
        "-ftree-vectorize",
        f"-I{library.INCLUDE}",
        f"-I{library.FOLDER}",
        "-isystem",
        str(mlx / "include"),
    ]
    headers += [*mlx.glob("include/mlx/*.h"), *library.INCLUDE.glob("*.h")]
    headers += [*library.FOLDER.glob("bindings/*.h"), *library.FOLDER.glob("tape/*.h")]
    units = [Unit(path.stem, path.read_text(), flags, headers) for path in own]
    link_flags = [f"-L{mlx / 'lib'}", "-lmlx", "-Xlinker", "-rpath", "-Xlinker", str(mlx / "lib")]
    if sys.platform == "darwin":  # Python's own symbols are found when the module is loaded
        link_flags += ["-undefined", "dynamic_lookup"]
    return Library("the link to MLX", [*units, runtime], link_flags)


def _load(path: Path) -> None:
    global _extension
    if _extension is not None:  # its classes can be registered only once
        return
    loader = importlib.machinery.ExtensionFileLoader(_MODULE, str(path))
    spec = importlib.machinery.ModuleSpec(_MODULE, loader, origin=str(path))
    try:
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"their link to MLX does not load: {error}") from error
    # A nanobind whose internals differ from MLX's builds well, and then knows no MLX array.
    if not module.is_array(namespace("mlx").array(0)):
        ours, theirs = map(importlib.metadata.version, ("nanobind", "mlx"))
        raise BuildError(
            f"nanobind {ours} does not match the one inside MLX {theirs}. Install the nanobind "
            f'that this MLX was built with. For a tested MLX, run: pip install "{_NANOBIND}"'
        )
    _extension, mlx_probe().ask_mlx = module, module.is_tracer


def link() -> Any:
    """The Python module, which also has the tape. None if it cannot be built."""
    return None if library.build_or_error([], BINDING) else _extension


def _open(schema: Schema, buffers: library.Buffers) -> library.Invoke:
    mx, inputs = namespace("mlx"), list(buffers.inputs)
    return _extension.bind(
        name=schema.name,
        address=library.entry_point(schema),
        offsets=[schema.offsets[name] for name in (*inputs, *buffers.results)],
        shapes=[spec.shape for spec in buffers.results.values()],
        dtypes=[dtype_in(mx, spec.dtype) for spec in buffers.results.values()],
        donors=[
            inputs.index(buffers.in_place[name]) if name in buffers.in_place else -1
            for name in buffers.results
        ],
        long_work=library.LONG_WORK,
    )


BINDING = library.Binding(_open, _library, _load)
