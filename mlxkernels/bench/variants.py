"""Every way in which this machine can run a recurrent call, past the automatic choice."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlxkernels import _arrays, _dispatch, _platform
from mlxkernels._arrays import Array, Kind
from mlxkernels._call import Call, load
from mlxkernels._dispatch import Explanation
from mlxkernels._math.inputs import operands


def on_metal() -> bool:
    return not _arrays.missing("mlx") and _platform.of_mlx() == "metal"


def backends(simulator: bool = False) -> dict[str, Kind]:
    """Those that are here, each with the arrays that it takes as they are."""
    wanted: dict[str, tuple[Kind, bool]] = {
        "metal": ("mlx", on_metal()),
        "metal-sim": ("mlx", simulator),
        "jax": ("jax", True),
        "mlx": ("mlx", True),
    }
    return {
        name: kind
        for name, (kind, is_wanted) in wanted.items()
        if is_wanted and not _arrays.missing(kind)
    }


def of(backend: str, call: Call) -> Iterator[Explanation]:
    """A Metal kernel is listed if it fits the call and the GPU, even if it would fail."""
    names: Sequence[str] = ["ops"]
    if backend == "jax":
        is_native = _platform.default_jax_device().platform == "cpu" and load(
            "portable.cpu.native"
        ).is_ready(call.kernel_name, False)
        names = ["native"] * is_native + ["xla"]
    elif backend != "mlx":
        kernels = load("metal.selection").kernels(call)
        has_nax = backend == "metal-sim" or _arrays.namespace("mlx").metal.is_nax_available()
        names = [
            x for x in kernels.VARIANTS if not kernels.refusal(x, call) and (has_nax or x != "nax")
        ]
    return (Explanation(backend, name, "named") for name in names)


def run(call: Call, chosen: Explanation) -> Mapping[str, Any]:
    """The results, or the gradients by the op's own argument names, once they are ready."""
    results: Sequence[Array] = _dispatch.run_as(call, chosen)
    if call.kind == "mlx":
        _arrays.namespace("mlx").eval(results)
    else:
        results = [x.block_until_ready() for x in results]
    names = [*operands(call.inputs), "initial_state"] if call.cotangents else ["y", "state"]
    return dict(zip(names, results, strict=True))
