"""What the dispatcher sees of the "mlx" back end."""

import mlx.core as mx

from mlxkernels import _platform
from mlxkernels._arrays import Array
from mlxkernels._call import Call, Choice
from mlxkernels._math import attention, blocks
from mlxkernels.plain.engine import ENGINE, TRANSFORMABLE


class Plain:
    def choose(self, call: Call) -> Choice:
        if (
            call.module == "attention"
            and not call.cotangents
            and attention.fused(mx, call.inputs, call.options)
        ):
            return Choice("fused", "mx.fast.scaled_dot_product_attention")
        return Choice("ops", "plain MLX ops")

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        if not call.is_recurrent:
            return call.implementation("plain").run(call, variant)
        engine, rule = ENGINE if variant == "ops" else TRANSFORMABLE, call.implementation("_math")
        engine = engine._replace(cheap_loops=_platform.of_mlx() == "cpu")
        return blocks.run(engine, rule, call.inputs, call.options, call.cotangents)


BACKEND = Plain()
