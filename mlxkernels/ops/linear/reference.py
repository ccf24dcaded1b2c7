"""The product with a dense or quantized weight, in array operations, and in float64."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, cast, present
from mlxkernels.core.op import Results
from mlxkernels.ops.common.sequence import promoted
from mlxkernels.ops.linear import weights

if TYPE_CHECKING:
    from mlxkernels.ops.linear.declaration import Inputs, Options


def result_dtype(inputs: Inputs[ShapedT], options: Options) -> str:
    return options.dtype or promoted(inputs if inputs.residual is None else [inputs.residual])


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> Results:
    x, weight, scales, biases, bias, indices, residual = inputs
    if options.layout is not None and scales is not None:
        weight = weights.dequantized(xp, weight, scales, biases, options.layout)
    x, weight = x.astype(xp.float32), weight.astype(xp.float32)
    matrix = weight if options.transposed else weight.swapaxes(-1, -2)
    if indices is None:
        y = x @ matrix
    else:
        indices = xp.stop_gradient(indices)
        y = xp.gather_mm(x[:, :, None], matrix, rhs_indices=indices).squeeze(2)
        bias = None if bias is None else bias[indices]
    for addend in present([bias, residual]):
        y = y + addend
    return (cast(xp, y, result_dtype(inputs, options)),)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    weight, layout = inputs.weight, options.layout
    if layout is not None:
        digits = np.unpackbits(weight.view(np.uint8), axis=1, bitorder="little")
        codes = digits.reshape(len(weight), -1, layout.bits) @ 2.0 ** np.arange(layout.bits)
        scales, biases = (np.repeat(np.array(x), layout.group, axis=1) for x in inputs[2:4])
        weight = codes * scales + biases
    return [inputs.x @ weight.T]
