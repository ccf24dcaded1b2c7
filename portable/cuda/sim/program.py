"""The text that NVRTC gets, as C++ for the simulator's runtime."""

import re
from pathlib import Path
from typing import NamedTuple

from mlxkernels.metal.sim.program import INCLUDE
from mlxkernels.portable.cuda.source import Program

_STAND_IN = Path(__file__).with_name("cuda.h")
_SHARED_VARIABLE = "__shared__ __align__(16) T variable;"  # the only one, in the prelude
# The strings of an instruction, and then its operands.
_ASSEMBLY = re.compile(r'\basm(?: volatile)?\(\s*((?:"[^"]*"\s*)+)(:[^;]*)\);')
_OPERAND = re.compile(r'"[=+]?\w"\(([^()]*)\)')


class Simulated(NamedTuple):
    program: Program

    @property
    def title(self) -> str:
        return f"[cuda-sim] {self.program.title}"

    @property
    def flags(self) -> list[str]:
        return ["-std=c++17", "-nostdinc", "-isystem", str(INCLUDE)]

    def as_cpp(self) -> str:
        """Only shared variables and inline PTX are rewritten, since C++ has neither."""
        program = self.program
        text = program.whole_text.replace(
            _SHARED_VARIABLE, "T& variable = sim::shared<T, Index>();"
        )
        buffers = ", ".join(
            f"sim::buffer({i})" for i in range(len(program.inputs + program.outputs))
        )
        entry = f"void sim::kernel_entry() {{ {program.name}({buffers}); }}"
        return f"{_STAND_IN.read_text()}\n#line 1\n{_ASSEMBLY.sub(_as_call, text)}\n{entry}\n"


def _as_call(statement: re.Match[str]) -> str:
    instruction = "".join(re.findall(r'"([^"]*)"', statement[1]))
    operands = _OPERAND.findall(statement[2])
    arguments = ", ".join(operands[int(number)] for number in re.findall(r"%(\d+)", instruction))
    opcode = instruction.split()[0].replace(".", "_")
    return f"sim::ptx::{opcode}({arguments});" + "\n" * statement[0].count("\n")
