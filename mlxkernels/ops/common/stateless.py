"""What the ops share whose tokens do not depend on one another."""

from collections.abc import Hashable, Iterable
from typing import Any

from mlxkernels.core.arrays import Array, Shaped, dtype_name, present
from mlxkernels.core.engine import Engine
from mlxkernels.core.op import AnyOp, Results


def array_form(
    engine: Engine, op: AnyOp, inputs: Any, options: Hashable, cotangents: Results
) -> Results:
    """The op's definition, or with cotangents its gradients."""
    if not cotangents:
        return op.definition(engine.xp, inputs, options)
    names = op.differentiable(inputs)

    def function(*values: Array) -> Results:
        changed = op.replace(inputs, dict(zip(names, values, strict=True)))
        return tuple(op.definition(engine.xp, changed, options))

    return engine.vjp(function, [getattr(inputs, name) for name in names], tuple(cotangents))


def promoted(arrays: Iterable[Shaped | None]) -> str:
    """The dtype that the floats among these share, or else float32."""
    dtypes = {name for x in present(arrays) if "float" in (name := dtype_name(x))}
    return dtypes.pop() if dtypes in ({"float16"}, {"bfloat16"}) else "float32"
