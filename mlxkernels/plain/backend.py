"""What the dispatcher sees of the "mlx" back end."""

from mlxkernels._arrays import Array
from mlxkernels._call import Call, Choice
from mlxkernels.plain.engine import ENGINE, TRANSFORMABLE


class Plain:
    def choose(self, call: Call) -> Choice:
        return Choice("ops", "plain MLX ops")

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        rule = call.implementation("_math")
        engine = ENGINE if variant == "ops" else TRANSFORMABLE
        if call.cotangents:
            return rule.backward(engine, call.inputs, call.options, call.cotangents)
        return rule.forward(engine, call.inputs, call.options)


BACKEND = Plain()
