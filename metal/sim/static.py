"""Type-checks a program with Metal's address spaces in place, which running it must erase."""

import functools

from mlxkernels.core import build_cache
from mlxkernels.metal.sim.execute import SimulatorError
from mlxkernels.metal.sim.lint import lint
from mlxkernels.metal.sim.program import Program

CLANGS = (*(f"clang++-{version}" for version in range(23, 16, -1)), "clang++")
_FLAGS = (
    *("-xc++", "-fsyntax-only", "-DSIM_STATIC", "-Xclang", "-cl-single-precision-constant"),
    # A C-style cast would move a pointer between address spaces without a word.
    *("-Werror=old-style-cast", "-Werror=vla", "-Wno-unknown-attributes"),
)


@functools.cache
def find_clang() -> str | None:
    """A clang that computes with both 16-bit float types, as versions from 17 on do."""
    source = "float f(__bf16 a, _Float16 b) { return a * a; }"
    return build_cache.first_that_compiles(CLANGS, _FLAGS, source)


def check(program: Program) -> list[str]:
    """What Apple's compiler would reject in `program`, as far as lint and clang can tell."""
    clang = find_clang()
    if clang is None:
        raise SimulatorError("[metal-sim] The static pass needs clang 17 or newer on the PATH.")
    problems = lint(program.source)
    try:
        build_cache.execute([clang, *program.flags, *_FLAGS, "-"], program.as_cpp())
    except build_cache.BuildError as error:
        problems.append(str(error))
    return problems
