"""Every op that the runtime knows."""

from mlxkernels.core.op import AnyOp
from mlxkernels.ops import experts, layers, rowwise
from mlxkernels.ops.attention import declaration as attention
from mlxkernels.ops.causal_conv1d import declaration as causal_conv1d
from mlxkernels.ops.gated_delta import declaration as gated_delta
from mlxkernels.ops.kv_quantize import declaration as kv_quantize
from mlxkernels.ops.linear import declaration as linear
from mlxkernels.ops.selective_scan import declaration as selective_scan
from mlxkernels.ops.ssd import declaration as ssd

OPS: list[AnyOp] = [
    module.OP
    for module in (gated_delta, selective_scan, ssd, causal_conv1d, attention, kv_quantize, linear)
]
OPS += [*layers.OPS, *rowwise.OPS, *experts.OPS]
