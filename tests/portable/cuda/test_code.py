"""What NVIDIA's compiler makes of every CUDA kernel, at real models' head shapes.

`pytest tests/portable/cuda/test_code.py -s` prints the figures.
"""

import importlib.util
import math
import re
from pathlib import Path

import mlx.core as mx
import pytest

from mlxkernels.core.arrays import dtype_in
from mlxkernels.ops.explain import call_of
from mlxkernels.portable.cuda import nvrtc
from mlxkernels.portable.cuda.gpu import CudaGpu
from mlxkernels.portable.cuda.table import table
from tests.support import expert_cases
from tests.support import layer_shapes as layers
from tests.support import recurrent_shapes as recurrent
from tests.support import rowwise_shapes as rowwise
from tests.support.cases import full
from tests.support.launching import launch_if_supported
from tests.support.layer_cases import FORMS

pytestmark = pytest.mark.usefixtures("with_nvrtc")

REGISTERS_OF_A_BLOCK = 65536
SHARED_BYTES = 48 * 1024  # more would have to be asked for at each launch
MULTIPROCESSORS = 132  # of an H100


def resources_of(compiled):
    """A thread's registers and spilled bytes, and a block's shared bytes."""
    return [
        max(map(int, re.findall(rf"(\d+) {unit}", compiled.log)), default=0)
        for unit in ("registers", "bytes stack frame", "bytes smem")
    ]


def launches_of(call, architecture, wanted=lambda row: True):
    """Every different launch that the CUDA rows would make for this call. None is run."""
    found = {}

    def record(signature, launch):
        found[launch.program] = launch
        return lambda arrays: [mx.zeros(x.shape, dtype_in(mx, x.dtype)) for x in launch.outputs]

    def no_part(op, inputs, options, stops=()):
        return [mx.zeros(x.shape) for x in op.results(op.specs_of(inputs), options)]

    for row in table(CudaGpu(record), lambda signature: architecture):
        if row.op is call.op and wanted(row):
            launch_if_supported(row, call, no_part)
    assert found
    return list(found.values())


def recurrence(make, sizes, dtype="bfloat16"):
    op, case = make(getattr(mx, dtype), **sizes)
    return call_of(op, **case)


def layer(form, T, dtype="bfloat16"):
    sizes = (layers.REAL | layers.MORE)[form]
    return FORMS[form](T=T, rows=1, dtype=dtype, **sizes).changed(mask=None).call()


def assert_fits(launch, architecture, text=None, flags=()):
    compiled = nvrtc.compile_text(text or launch.program.whole_text, architecture, flags)
    registers, spilled, shared = resources_of(compiled)
    threads, blocks = math.prod(launch.threads), math.prod(launch.blocks)
    print(
        f"\n| {launch.program.title} | sm_{architecture} | {registers} registers "
        f"| {blocks} blocks of {threads} threads | {shared} B shared | {spilled} B spilled |"
    )
    assert spilled == 0, launch.program.title
    assert registers > 0
    assert -(-registers // 8) * 8 * threads <= REGISTERS_OF_A_BLOCK, launch.program.title
    assert shared <= SHARED_BYTES, launch.program.title
    return compiled


def test_the_scan_uses_tensor_cores_and_wide_loads_and_fills_a_large_gpu():
    def is_wanted(row):
        return (row.variant, row.direction) == ("mma", "forward")

    _, scan = launches_of(recurrence(recurrent.delta, {}), 90, is_wanted)
    ptx = assert_fits(scan, 90).ptx
    assert "mma.sync.aligned.m16n8k8" in ptx
    assert re.search(r"ld\.global\S*\.v4", ptx)
    assert math.prod(scan.blocks) >= MULTIPROCESSORS


def test_a_spill_is_seen():
    text = """extern "C" __global__ void spill(float* x, const int* at) {
        float kept[300];
        for (int i = 0; i < 300; ++i) kept[i] = x[i];
        x[0] = kept[*at];
    }"""
    assert resources_of(nvrtc.compile_text(text, 90))[1] >= 1200


every_architecture = pytest.mark.parametrize("architecture", [75, 80, 90])
MAIN_CALLS = [
    *((recurrence, case) for case in recurrent.MAIN_SHAPES),
    *((layer, (form, 1)) for form in layers.REAL),
    *((layer, (form, 128)) for form in layers.REAL if form not in layers.ONLY_STEPS),
    *((rowwise.real_call, (name,)) for name in rowwise.REAL),
    *(
        (expert_cases.real_call, (model, op))
        for model in expert_cases.REAL
        for op in ("router", "experts")
    ),
]
OTHER_CALLS = [
    *((recurrence, case) for case in recurrent.OTHER_SHAPES),
    *((recurrence, (*case, "float32")) for case in recurrent.MAIN_SHAPES),
    (recurrence, (recurrent.delta, {}, "float16")),
    *((layer, (form, 8)) for form in layers.REAL),
    *((layer, (form, 1)) for form in layers.MORE),
]


def title(value):
    return "-".join(map(str, map(recurrent.title, value))) if isinstance(value, tuple) else ""


@pytest.mark.all_kernels
@every_architecture
@pytest.mark.parametrize(
    ("make", "case"), [*MAIN_CALLS, *(full(*call) for call in OTHER_CALLS)], ids=title
)
def test_no_kernel_spills(make, case, architecture):
    for launch in launches_of(make(*case), architecture):
        assert_fits(launch, architecture)


def in_the_wrapper_of_mlx(program, has_its_source):
    """MLX puts its headers before ours, and the body into a function with typed pointers.

    Its wheels lack its own header, so without its source the ones that it includes stand in.
    """
    own = ["mlx/backend/cuda/device/utils.cuh"]
    headers = [*(own if has_its_source else ["cuda_bf16.h", "cuda_fp16.h"]), "cooperative_groups.h"]
    parameters = [f"const __nv_bfloat16* {name}" for name in program.inputs]
    parameters += [f"__half* {name}" for name in program.outputs]
    return f"""{"".join(f"#include <{name}>{chr(10)}" for name in headers)}
        {program.text}
        namespace mlx::core::cu {{
        __global__ void custom_kernel_{program.name}({", ".join(parameters)}) {{ {program.call} }}
        }}"""


@pytest.mark.all_kernels
@pytest.mark.parametrize("architecture", [full(75), full(80), 90])
@pytest.mark.parametrize(("make", "case"), MAIN_CALLS, ids=title)
def test_no_kernel_spills_in_the_wrapper_of_mlx(make, case, architecture, request):
    include = Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0], "include")
    source = request.config.getoption("--mlx-source")
    folders = [include, include / "cccl", *([source] if source else [])]
    flags = ["--device-as-default-execution-space", *(f"-I{folder}" for folder in folders)]
    for launch in launches_of(make(*case), architecture):
        text = in_the_wrapper_of_mlx(launch.program, has_its_source=bool(source))
        assert_fits(launch, architecture, text, flags)
