"""Skips the tests that need what a virtual Apple GPU may lack: simdgroup matrices and bfloat.

Such a GPU can do more than it advertises, so each feature is tried. A test skips at the moment
when it would launch a kernel that needs a missing one. That comes before the package can step
down, so a `FallbackWarning` about any other kernel is still an error.
"""

import re

import mlx.core as mx
import numpy as np
import pytest

NO_NAX = "this Apple GPU has no nax"
NO_MATRICES = "this Apple GPU has no simdgroup matrices"
NO_BFLOAT = "this Apple GPU has no bfloat"

_INCLUDE_MATRICES = "#include <metal_simdgroup_matrix>\n"
_SQUARE_EACH = """
    for (uint i = thread_position_in_grid.x; i < 64; i += 32) {
      y[i] = static_cast<T>(static_cast<float>(x[i]) * static_cast<float>(x[i]));
    }
"""
_SQUARE_MATRIX = """
    metal::simdgroup_matrix<T, 8, 8> matrix, square;
    simdgroup_load(matrix, x, 8);
    simdgroup_multiply(square, matrix, matrix);
    simdgroup_store(square, y, 8);
"""
# How MLX's own kernels that need a feature are named.
_IN_MLX_NAMES = {NO_MATRICES: "steel_|qmm", NO_BFLOAT: "bfloat16"}


def find_missing(metal_kernel):
    """The reason to skip for each feature that fails in a tiny kernel."""
    x = np.arange(64, dtype=np.float32).reshape(8, 8) % 7  # its squares are exact in bfloat

    def works(name, source, dtype, expected, header=""):
        try:
            kernel = metal_kernel(
                name=name, input_names=["x"], output_names=["y"], source=source, header=header
            )
            (y,) = kernel(
                inputs=[mx.array(x, dtype)],
                template=[("T", dtype)],
                grid=(32, 1, 1),
                threadgroup=(32, 1, 1),
                output_shapes=[x.shape],
                output_dtypes=[dtype],
            )
            return y.tolist() == expected.tolist()
        except (RuntimeError, ValueError):
            return False

    if not works("probe_plain", _SQUARE_EACH, mx.float32, x * x):
        return []  # a GPU that runs nothing has no excuse, and its tests must fail
    missing = []
    if not works("probe_matrices", _SQUARE_MATRIX, mx.float32, x @ x, _INCLUDE_MATRICES):
        missing.append(NO_MATRICES)
    if not works("probe_bfloat", _SQUARE_EACH, mx.bfloat16, x * x):
        missing.append(NO_BFLOAT)
    return missing


def skipping(metal_kernel, missing):
    """`metal_kernel`, but a launch that needs a missing feature skips the test."""

    def define(**definition):
        kernel = metal_kernel(**definition)

        def launch(**call):
            if NO_MATRICES in missing and _INCLUDE_MATRICES in definition.get("header", ""):
                pytest.skip(NO_MATRICES)
            dtypes = [x.dtype for x in call["inputs"] if isinstance(x, mx.array)]
            if NO_BFLOAT in missing and mx.bfloat16 in [*dtypes, *call["output_dtypes"]]:
                pytest.skip(NO_BFLOAT)
            return kernel(**call)

        return launch

    return define


def reason_behind(error, missing):
    """The missing feature for want of which MLX could not load a kernel of its own, if any."""
    for reason in missing:
        if re.search(rf"Unable to load kernel \S*({_IN_MLX_NAMES[reason]})", str(error)):
            return reason
    return None


def may_skip(message, target):
    """Whether --require-metal accepts this skip. No sequential kernel may need matrices."""
    if NO_MATRICES in message:
        return target is None or target.variant != "sequential"
    return NO_NAX in message or NO_BFLOAT in message
