"""An append's arithmetic in MLX ops."""

import mlx.core as mx

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math import encode


def run(call: Call, variant: str) -> tuple[Array, ...]:
    return encode.directly(mx, call.inputs, call.options)
