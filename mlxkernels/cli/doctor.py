"""Show versions, devices and the compiler, where each op would run and why, and any advice."""

import argparse
import os
import platform
import textwrap
import warnings
from collections.abc import Iterator

import mlxkernels as mk
from mlxkernels.bench import report, variants
from mlxkernels.cli.arguments import CommandError, require_library
from mlxkernels.core import build_cache, cpu_levels, environment, hardware, versions
from mlxkernels.core.arrays import TITLES, Kind, missing
from mlxkernels.core.op import AnyOp
from mlxkernels.lm.patching import patch_targets
from mlxkernels.lm.patching.mlx_lm_private import DOWNLOAD
from mlxkernels.lm.patching.patch_targets import MLX_LM, MLX_VLM
from mlxkernels.ops.common import samples
from mlxkernels.runtime import dispatch, registry, tuning
from mlxkernels.runtime.call import Call, Explanation

_VARIABLES = ("MLXKERNELS_", "GATED_DELTA_", "MLX_", "XLA_", "JAX_", "LD_PRELOAD", "CXX")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="FOLDER_OR_NAME",
        help="say which of this model's layers run on our kernels, in place of the list of ops",
    )


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mk.FallbackWarning)
        print(*machine(), sep="\n", flush=True)
        subject = "calls run" if arguments.model is None else "its layers run"
        print(f"\nWhere {subject} (this compiles any kernels that they lack):", flush=True)
        for line in _choices() if arguments.model is None else _reports(arguments.model):
            print(f"  {line}", flush=True)
        advice = list(_advice())
    advice += dict.fromkeys(str(x.message) for x in caught if x.category is mk.FallbackWarning)
    print(
        "\nAdvice:",
        *(f"- {line}" for line in advice or ["None. All is as it should be."]),
        sep="\n",
    )
    return 0


def machine() -> Iterator[str]:
    yield "Versions: " + ", ".join(
        f"{name} {version}" for name, version in report.versions().items()
    )
    tested = (f"{name} {', '.join(numbers)}" for name, numbers in versions.TESTED.items())
    yield f"Tested:   {'; '.join(tested)}"
    yield f"System:   Python {platform.python_version()} on {platform.platform()}"
    for kind in _libraries(present=False):
        yield f"{TITLES[kind]}:      {missing(kind) or mk.device.current(kind)}"
    yield f"Threads:  {_threads()}"
    yield f"Compiler: {_compiler() or 'none'}"
    if not variants.on_metal():  # Metal compiles its own kernels
        yield f"Kernels:  {_kernels()}"
    yield f"Tuning:   {'in use' if tuning.table() else 'none'}"
    if variables := [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith(_VARIABLES) and (name, value) != hardware.SHARED_GPU
    ]:
        yield f"Set:      {' '.join(variables)}"


def _libraries(present: bool = True) -> list[Kind]:
    kinds: list[Kind] = ["mlx", "jax"]
    return [kind for kind in kinds if not (present and missing(kind))]


def _threads() -> str:
    threads, cores = environment.threads(), hardware.performance_cores()
    default = "one for each physical performance core"
    if quotas := hardware.cpu_quotas():
        default += f" within the quota of {min(quotas):g} CPUs"
    reason = default if threads == cores else f"by MLXKERNELS_THREADS, in place of {cores}"
    return f"{threads} in CPU kernels ({reason}), {hardware.logical_cpus()} for compiling"


def _compiler() -> str | None:
    try:
        return build_cache.execute([*build_cache.compiler(), "--version"]).partition("\n")[0]
    except build_cache.BuildError:
        return None


def _kernels() -> str:
    try:
        level = cpu_levels.of_this_cpu()[0]
    except build_cache.BuildError:
        return "this CPU has no level, so its C++ needs a compiler"
    files = list(map(build_cache.find, registry.backend("jax").libraries([level])))
    prebuilt = sum(build_cache.PREBUILT in file.parents for file in files if file)
    unbuilt = files.count(None)
    return (
        f"for level {level.name}, {prebuilt} from the wheel, "
        f"{len(files) - prebuilt - unbuilt} in the cache, and {unbuilt} to compile at first use"
    )


def _choices() -> Iterator[str]:
    """For a real layer in bfloat16, in the library that a model would use."""
    ops_at: dict[Explanation, list[str]] = {}
    for kind in _libraries()[:1]:
        if kind == "mlx":
            dispatch.get_ready(registry.OPS, ["forward"])
        for op in registry.OPS:
            decode, prefill = (_place(op, kind, T) for T in (1, 128))
            if decode == prefill:
                ops_at.setdefault(decode, []).append(op.name)
            else:
                ops_at.setdefault(decode, []).append(f"{op.name}[decode]")
                ops_at.setdefault(prefill, []).append(f"{op.name}[prefill]")
    for place, names in ops_at.items():
        yield str(place)
        yield from textwrap.wrap(
            ", ".join(names), 96, initial_indent="    ", subsequent_indent="    "
        )


def _place(op: AnyOp, kind: Kind, T: int) -> Explanation:
    sample = samples.example(op, 1, T, "bfloat16", op.examples.real_sizes)
    return dispatch.explain(Call(op, sample.on(kind), sample.options))


def _reports(source: str) -> Iterator[str]:
    """One for each library that is installed and loads the model. Only a race reads weights."""
    libraries = [name for name in (MLX_LM, MLX_VLM) if patch_targets.is_installed(name)]
    failures = []
    for library in libraries or [MLX_LM]:
        require_library(library)
        title, utils = library.replace("_", "-"), patch_targets.module("utils", library)
        with mk.patch() as patch:
            try:
                is_lm = library == MLX_LM
                folder = getattr(utils, DOWNLOAD if is_lm else "get_model_path")(source)
                loaded = utils.load_model(folder, lazy=True)
            except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
                cause = str(error).partition("\n")[0]
                failures.append(f"{title} does not load {source}: {cause}")
                continue
            yield f"In {title}:"
            lines = patch.report(loaded[0] if is_lm else loaded).splitlines()
            yield from (f"  {line}" for line in lines)
    if len(failures) == len(libraries):
        raise CommandError("; ".join(failures))
    yield from failures


def _advice() -> Iterator[str]:
    libraries = _libraries()
    where = mk.device.current("mlx").platform if "mlx" in libraries else None
    if where is None:
        yield 'MLX is missing, so only JAX and NumPy arrays work. In a clone: pip install ".[cpu]"'
    if any(mk.device.current(kind).platform == "cuda" for kind in libraries):
        yield "Run `mlxkernels check`. The CUDA kernels have been tested only in a simulator."
    if where == "metal":
        yield "Run `mlxkernels check`. `mlxkernels tune` runs the races ahead of time."
    if where is not None:
        try:
            with mk.patch() as patch:
                repr(patch)  # looks at all of mlx-lm, and warns of whatever it leaves alone
        except ImportError:
            yield 'mk.patch() needs mlx-lm. In a clone: pip install ".[lm]"'
