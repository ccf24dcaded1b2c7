"""`mk.nn.Linear`."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxkernels.core.hardware import is_on_a_slow_cpu
from mlxkernels.lm.dense import products, standing_in


def _needs_our_product() -> bool:
    """Under the patch, MLX's own layers have it."""
    return not standing_in.is_on and is_on_a_slow_cpu()


class Linear(nn.Linear):
    """`mlx.nn.Linear`, which on a Linux CPU runs on our kernels without a patch, also quantized."""

    def __call__(self, x: mx.array) -> mx.array:
        y = products.linear(self, x) if _needs_our_product() else None
        return super().__call__(x) if y is None else y

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> Any:
        if quantize_input:
            return super().to_quantized(group_size, bits, mode, quantize_input)
        # MLX takes None for these too, though its annotations leave that out.
        return QuantizedLinear.from_linear(self, group_size, bits, mode)  # type: ignore[arg-type]


class QuantizedLinear(nn.QuantizedLinear):
    def __call__(self, x: mx.array) -> mx.array:
        y = products.quantized_linear(self, x, eight_bits=False) if _needs_our_product() else None
        return super().__call__(x) if y is None else y
