"""What the dispatcher sees of the "mlx" back end."""

from mlxkernels import _platform
from mlxkernels._arrays import Array
from mlxkernels._call import Call, Choice
from mlxkernels._math import blocks
from mlxkernels.plain.engine import ENGINE, TRANSFORMABLE


class Plain:
    def choose(self, call: Call) -> Choice:
        return Choice("ops", "plain MLX ops")

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        engine, rule = ENGINE if variant == "ops" else TRANSFORMABLE, call.implementation("_math")
        engine = engine._replace(cheap_loops=_platform.of_mlx() == "cpu")
        return blocks.run(engine, rule, call.inputs, call.options, call.cotangents)


BACKEND = Plain()
