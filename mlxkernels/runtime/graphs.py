"""Repeats a fused step on Metal from a graph that `mx.compile` has kept.

MLX then compares the shapes, dtypes and device in C++, and copies the kernel's node without
writing its source again. Every array is an argument, so the graph holds no weight.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from mlxkernels.core import environment, hardware
from mlxkernels.core.arrays import Array, kind_of
from mlxkernels.core.kernel import NARROW_STEP, STEP, Upstream
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.core.tracing import compiled_apart, mlx_probe
from mlxkernels.runtime import plans
from mlxkernels.runtime.call import AnyCall
from mlxkernels.runtime.plans import Plan

_MOST_GRAPHS = 512


class _Graph(NamedTuple):
    by_specs: Mapping[Hashable, Plan]
    run: Callable[..., Results]  # it gives nothing for arrays that fit none of those plans


def may_run() -> bool:
    """A graph has no rules for transformations, and tells a watcher of no plan."""
    return (
        bool(plans.shortcuts) and plans.watcher.get() is None and not mlx_probe().may_be_tracing()
    )


def _key(op: AnyOp, arrays: Sequence[Any], options: Hashable, upstream: object) -> Hashable:
    return op, arrays[0].shape, options, upstream, *map(environment.raw_value, op.variables)


def run(op: AnyOp, arrays: Sequence[Any], options: Hashable, upstream: Upstream | None) -> Results:
    """The op's results, or none if no graph has been kept for such a call. Ask `may_run` first."""
    try:
        graph = plans.shortcuts.get(_key(op, arrays, options, upstream))
        return () if graph is None else graph.run(*arrays)
    except (AttributeError, TypeError, ValueError):
        return ()  # some argument is malformed, and the checks will say which


def keep(call: AnyCall, plan: Plan) -> None:
    """Keeps the graph of a call that has found this plan, if that only launches our kernels."""
    op, specs = call.op, plan.signature.specs
    if (
        plan.variant not in (STEP, NARROW_STEP)
        or plan.prepare
        or plan.explain(call.inputs).backend != "metal"
    ):
        return
    if "mlx" in map(kind_of, call.options or ()):  # such an option may change in place
        return
    key = _key(op, call.inputs, call.options, call.upstream)
    known = plans.shortcuts[key].by_specs if key in plans.shortcuts else {}
    if specs in known:
        return
    by_specs = {**known, specs: plan}

    def step(*arrays: Array | None) -> Results:
        """MLX runs this once for each new set of shapes, dtypes and device."""
        inputs = op.record(*arrays)
        found = by_specs.get(op.specs_of(inputs))
        return found.untraced(inputs) if found and hardware.mlx_platform() == "metal" else ()

    if len(plans.shortcuts) >= _MOST_GRAPHS:
        plans.shortcuts.clear()
    plans.shortcuts[key] = _Graph(by_specs, compiled_apart(step))
