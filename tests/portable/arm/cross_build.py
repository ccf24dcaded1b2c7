"""Builds the package's C++ with its own flags, but with a compiler for another machine."""

from unittest import mock

from mlxkernels.core import build_cache
from mlxkernels.portable.cpu import library


def kernel_library(schema):
    """How the package builds this kernel, without the flag that names the host's CPU."""
    with mock.patch.object(build_cache, "host_flags", list):
        return library._library_of(schema)


def build(compiler, libraries):
    """The file of each library. It raises the compiler's complaint if one does not build."""
    with mock.patch.object(build_cache, "compiler", return_value=compiler):
        files = build_cache.build(libraries)
    for file in files:
        if isinstance(file, build_cache.BuildError):
            raise file
    return files
