"""Compiles a kernel for a real GPU, and reads what the compiler made of it.

The GPU is not Apple's, so the figures are a proxy. They show the shape of the code, and no time.
"""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mlxkernels.core import build_cache
from mlxkernels.metal.sim.execute import SimulatorError
from mlxkernels.metal.sim.kernel import Launch
from mlxkernels.metal.sim.program import Program
from mlxkernels.metal.sim.static import CLANGS

_LANES = 32
_MOST_REGISTERS = 128  # that a thread has on an M1
_FLAGS = (
    *("-xhip", "--cuda-device-only", "--offload-arch=gfx1030", "-nogpuinc", "-nogpulib"),
    *("-O2", "-S", "-o-", "-w", "-DSIM_PROXY"),
    *("-fno-strict-aliasing", "-Xclang", "-cl-single-precision-constant"),
)

_BLOCK = re.compile(r"^(?:\.LBB\d+_(\d+):|; %bb\.(\d+):)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\t[a-z].*", re.MULTILINE)
# The first two let only some lanes into a branch, and the third lets some leave a loop early.
_DIVERGES = re.compile(r"s_and_saveexec|v_cmpx_|s_andn2_b32 exec_lo")
_LOAD = re.compile(r"(?:global|flat)_load_[us]?(byte|short|dword)x?(\d?)")
_BYTES = {"byte": 1, "short": 2, "dword": 4}


class Section(NamedTuple):
    """Counts of the instructions in a part of a kernel, as written and not as executed."""

    instructions: int
    divergent_branches: int  # at which the lanes of a simdgroup may part
    waits: int  # for all loads that are under way
    loads: dict[int, int]  # how many there are of each width in bytes, without uniform ones


class Code(NamedTuple):
    """What a launch looks like to a GPU."""

    simdgroups: int
    registers: int  # of a lane, up to 128
    spilled_bytes: int  # of a lane, which did not fit them or were indexed at run time
    whole: Section
    main_loop: Section  # the longest loop, with all that is nested in it

    def __str__(self) -> str:
        lines = [
            f"{self.simdgroups} simdgroups, {self.registers} registers, "
            f"{self.spilled_bytes} bytes spilled"
        ]
        for title, part in (("whole kernel", self.whole), ("main loop", self.main_loop)):
            if not part.instructions:
                continue
            loads = ", ".join(f"{n} of {width} B" for width, n in sorted(part.loads.items()))
            lines.append(
                f"{title}: {part.instructions} instructions, {part.divergent_branches} divergent "
                f"branches, {part.waits} full waits; loads: {loads or 'none'}"
            )
        return "\n".join(lines)


@functools.cache
def find_clang() -> str | None:
    """A clang that can generate code for AMD GPUs. Apple's cannot."""
    return build_cache.first_that_compiles(CLANGS, _FLAGS, "float f(__bf16 a) { return a * a; }")


def generated_code(launch: Launch) -> Code:
    """The figures of a launch that `dry_run` collected."""
    assembly = assembly_of(launch.program, tuple(map(min, launch.threadgroup, launch.grid)))
    registers, spilled = (
        max(map(int, re.findall(rf"; {name}: (\d+)", assembly)))
        for name in ("NumVgprs", "ScratchSize")
    )
    loops = [_section(blocks) for blocks in _outermost_loops(assembly)]
    main_loop = max(loops, key=lambda loop: loop.instructions, default=_section([]))
    simdgroups = math.ceil(math.prod(launch.grid) / _LANES)
    return Code(simdgroups, registers, spilled, _section([assembly]), main_loop)


@functools.lru_cache(maxsize=64)
def assembly_of(program: Program, threadgroup: tuple[int, ...]) -> str:
    clang = find_clang()
    if clang is None:
        raise SimulatorError(
            "[metal-sim] Reading generated code needs clang 17 or newer with its AMDGPU target."
        )
    sizes = f"-DSIM_THREADGROUP={','.join(map(str, threadgroup))}"
    threads = math.prod(threadgroup)
    group = f"amdgpu_flat_work_group_size({threads}, {threads})"
    source = program.as_gpu_kernel(f"global, flatten, {group}, amdgpu_num_vgpr({_MOST_REGISTERS})")
    try:
        return build_cache.execute([clang, *program.flags, *_FLAGS, sizes, "-"], source)
    except build_cache.BuildError as error:
        raise SimulatorError(f"[metal-sim] {program.name} does not compile: {error}") from None


def _outermost_loops(assembly: str) -> Iterable[list[str]]:
    """The blocks of each loop. The compiler notes beside a block which loops it lies in."""
    starts = list(_BLOCK.finditer(assembly))
    ends = [found.start() for found in starts[1:]] + [len(assembly)]
    blocks = {
        found[1] or found[2]: assembly[found.start() : end]
        for found, end in zip(starts, ends, strict=True)
    }
    outermost = {}  # for each loop's first block
    for number, text in blocks.items():
        if "Loop Header" in text:
            parent = re.search(r"Parent Loop BB\d+_(\d+) Depth=1\b", text)
            outermost[number] = parent[1] if parent else number
    loops = defaultdict(list)
    for number, text in blocks.items():
        member = re.search(r"in Loop: Header=BB\d+_(\d+)", text)
        if (first := member[1] if member else number) in outermost:
            loops[outermost[first]].append(text)
    return loops.values()


def _section(blocks: Iterable[str]) -> Section:
    lines = [line for block in blocks for line in _INSTRUCTION.findall(block)]
    code = "\n".join(lines)
    widths = Counter(_BYTES[unit] * int(count or 1) for unit, count in _LOAD.findall(code))
    return Section(len(lines), len(_DIVERGES.findall(code)), code.count("vmcnt(0)"), dict(widths))
