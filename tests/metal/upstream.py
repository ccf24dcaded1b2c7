"""Apple's own recurrent kernels, read from the installed packages and run in the simulator."""

import importlib.util
import re
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

from mlxkernels.metal import sim
from tests.support import arrays
from tests.support.delta_cases import make

_INCLUDE = Path(mx.__file__).parent / "include"
_KERNELS = "mlx/backend/metal/kernels"


def mlx_lm(name="gated_delta"):
    """A private copy of mlx-lm's module, whose kernels are built for the simulator."""
    spec = importlib.util.find_spec(f"mlx_lm.models.{name}")
    module = importlib.util.module_from_spec(spec)
    with (
        mock.patch.object(mx.metal, "is_available", return_value=True),
        mock.patch.object(mx.fast, "metal_kernel", sim.metal_kernel),
    ):
        spec.loader.exec_module(module)
    return module


def _header(name, seen):
    if name in seen:
        return ""
    seen.add(name)
    text = (_INCLUDE / name).read_text().encode("ascii", "ignore").decode()
    # With address spaces erased, these would repeat the specialisation for `thread`.
    others = r"template <[^>]*>\s*struct pointer_element<(?!thread )[^}]*};"
    text = re.sub(others, "\n#ifdef SIM_ADDRESS_SPACES\n\\g<0>\n#endif\n", text)
    text = text.replace("#pragma once", "")
    text = re.sub(r"(bool \w+) \[\[function_constant\(\d+\)\]\]", r"constexpr \1 = false", text)
    return re.sub(r'#include "(mlx/.+)"', lambda found: _header(found[1], seen), text) + "\n"


def mlx_chunked(variant, q, k, v, gamma, beta, state, lockstep=True, edit=lambda text: text):
    (B, T, Hk, Dk), (Hv, Dv) = k.shape, v.shape[2:]
    file, function, C, extra = {
        "simdgroup": ("gated_delta_update.h", "chunk<InT, Dk, Dv, Hk, Hv, 8>", 8, ""),
        "nax": ("gated_delta_update_nax.h", "nax<InT, Dk, Dv, Hk, Hv, 16, 1>", 16, "out, " * 3),
    }[variant]
    source = f"""
        constant int& tokens = const_cast<constant int&>(T);
        gated_delta_fused_{function}(q, k, v, state, g, beta, y, out, tokens, {extra}
            thread_position_in_grid, thread_position_in_threadgroup, thread_index_in_simdgroup);
    """
    header = edit(_header(f"{_KERNELS}/{file}", {f"{_KERNELS}/utils.h"}))
    inputs = ["q", "k", "v", "state", "g", "beta", "T"]
    return sim.metal_kernel(variant, inputs, ["y", "out"], source, header, lockstep=lockstep)(
        inputs=[q, k, v, state, gamma, beta.astype(mx.float32), T],
        template=[("InT", q.dtype), ("Dk", Dk), ("Dv", Dv), ("Hk", Hk), ("Hv", Hv)],
        grid=(32, Dv // C, B * Hv),
        threadgroup=(32, 4, 1),
        output_shapes=[v.shape, state.shape],
        output_dtypes=[q.dtype, mx.float32],
    )


def run(name, case, **options):
    arguments = list(case.values())
    if name in ("simdgroup", "nax"):
        return mlx_chunked(name, *arguments, **options)
    module = mlx_lm()
    launch = {"packed": module.gated_delta_kernel, "one-row": module.gated_delta_kernel_unpacked}
    return launch[name](*arguments)


def ssm_step(x, dt, A, B, C, D, dt_bias, initial_state):
    """mlx-lm's kernel for one token of SSD. It applies softplus to the time step."""
    step = mlx_lm("ssm").ssm_update_kernel
    return step(x, mx.log(-A), B, C, D, dt, dt_bias, initial_state, (0.0, float("inf")))


def counted_work(run, per_key):
    """Of a delta kernel, for each token and value head."""
    case = arrays.all_to("mlx", make(T=128, Dk=128, Dv=128, dtype="bfloat16", per_key=per_key))
    with sim.recording() as runs:
        run(case)
    return sim.Counts(*(np.sum([x.counts for x in runs], axis=0) / 256).tolist())
