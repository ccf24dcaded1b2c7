"""Every Metal kernel, for a real GPU and for the simulator alike."""

from mlxkernels.core.kernel import AnyKernel
from mlxkernels.metal.attention import kernels as attention
from mlxkernels.metal.causal_conv1d import kernels as causal_conv1d
from mlxkernels.metal.experts import kernels as experts
from mlxkernels.metal.gated_delta import kernels as gated_delta
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.kv_quantize import kernels as kv_quantize
from mlxkernels.metal.layers import delta as delta_layer
from mlxkernels.metal.layers import mamba as mamba_layers
from mlxkernels.metal.layers import simple as simple_layers
from mlxkernels.metal.rowwise import kernels as rowwise
from mlxkernels.metal.selective_scan import kernels as selective_scan
from mlxkernels.metal.ssd import kernels as ssd


def table(gpu: Gpu) -> list[AnyKernel]:
    ops = gated_delta, selective_scan, ssd, causal_conv1d, attention, kv_quantize, rowwise
    layers = delta_layer, mamba_layers, simple_layers, experts
    return [row for module in (*ops, *layers) for row in module.rows(gpu)]
