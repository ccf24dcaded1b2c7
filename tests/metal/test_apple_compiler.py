"""Every row of the Metal table under Apple's own compiler, which needs no GPU.

The calls come from the ops' examples, so a new row is compiled without being listed here.
"""

import functools
import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import pytest

import mlxkernels.metal
from mlxkernels.metal import sim
from mlxkernels.metal.mlx_launch import MetalGpu
from mlxkernels.metal.table import table
from mlxkernels.runtime.call import Call
from tests.support.launching import launch_if_supported

pytestmark = pytest.mark.all_kernels

# Not the simulator's own table, which would refuse a real model's weights for their size.
ROWS = table(MetalGpu(sim.metal_kernel, lambda: True))
# One token, whose smallest inputs lie in another address space; a speculative step; a prompt.
TOKENS = [(1, 1), (2, 5), (2, 70)]

COMPILER = ["xcrun", "-sdk", "macosx", "metal"]
MLX_HEADERS = Path(mx.__file__).parent / "include"
PRELUDE = '#include "mlx/backend/metal/kernels/utils.h"\n'  # MLX puts it before a custom kernel
# The oldest and the newest language, each with its macOS. Tensor ops need the newest.
LANGUAGES = [("metal3.1", "14.0"), ("metal4.0", "26.2")]


def title(row):
    return f"{row.op.name}-{row.variant}-{row.direction}"


def programs_of(row, dtypes):
    """The sources that MLX generates for a row, at its op's real and small sizes."""
    op, examples = row.op, row.op.examples
    all_sizes = [examples.real_sizes, *examples.small_sizes]
    with sim.dry_run() as launches:
        for sizes, dtype, (B, T) in itertools.product(all_sizes, dtypes, TOKENS):
            specs, options = examples.describe(B, T, dtype, **sizes)
            inputs = op.map(specs, lambda x: mx.zeros(x.shape, getattr(mx, x.dtype)))
            launch_if_supported(row, Call(op, inputs, options))
    return list(dict.fromkeys(launch.program for launch in launches))


@functools.cache
def has_compiler():
    """Xcode has a stub in the compiler's place until its Metal toolchain is downloaded."""
    try:
        return subprocess.run([*COMPILER, "--version"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def errors_of(program, folder):
    """What Apple's compiler says of a program, for each language in which it fails."""
    file = folder / "kernel.metal"
    folder.mkdir()
    file.write_text(PRELUDE + program.source)
    needs_tensor_ops = "<MetalPerformancePrimitives/" in program.source
    errors = []
    for language, macos in LANGUAGES[-1:] if needs_tensor_ops else LANGUAGES:
        flags = [f"-std={language}", f"-mmacosx-version-min={macos}", "-fno-fast-math", "-w"]
        command = [*COMPILER, *flags, "-I", MLX_HEADERS, "-c", file, "-o", folder / "kernel.air"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            errors.append(f"{program.name}, in {language}:\n{done.stderr}")
    return errors


def test_the_examples_reach_every_row_and_every_kernel():
    programs = {title(row): programs_of(row, ["bfloat16"]) for row in ROWS}
    assert [name for name, found in programs.items() if not found] == []
    names = [program.name for found in programs.values() for program in found]
    for path in Path(mlxkernels.metal.__file__).parent.rglob("*.metal"):
        assert any(f"mk_{path.parent.name}_{path.stem}_" in name for name in names), path


@pytest.mark.full
@pytest.mark.parametrize("row", ROWS, ids=title)
def test_apples_compiler_accepts(row, request, tmp_path):
    if not has_compiler():
        stop = pytest.fail if request.config.getoption("--require-xcrun") else pytest.skip
        stop("Apple's compiler needs a Mac, with Xcode and its Metal toolchain")
    programs = programs_of(row, ["bfloat16", "float16", "float32"])
    folders = [tmp_path / str(index) for index in range(len(programs))]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        errors = [text for found in threads.map(errors_of, programs, folders) for text in found]
    assert not errors, "\n".join(errors)
