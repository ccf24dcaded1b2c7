"""The steps that mlx-lm's patched layers and the layers of `mk.nn` have in common."""

from typing import Any

from mlxkernels.algorithms import causal_conv1d
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.rollback import recording

_WITH_SILU = causal_conv1d.Options(silu=True)


def convolve(conv: Any, x: Array, state: Array | None, mask: Array | None) -> tuple[Any, Any]:
    """The output and the state of `conv`, a depthwise `nn.Conv1d` whose weight is [C, K, 1]."""
    inputs = causal_conv1d.Inputs(x, conv["weight"].squeeze(2), conv.get("bias"), state, mask)
    return recording.run(causal_conv1d.OP, inputs, _WITH_SILU)


def decay_rates(A_log: Array) -> Any:
    """The negative rates, in float32, whose logarithms a layer stores."""
    mx = namespace("mlx")
    return -A_log.astype(mx.float32).exp()
