"""The rows of LFM2's layer and of lightning attention. Each has only a step, of one launch."""

from functools import partial

from mlxkernels.core.kernel import AnyKernel
from mlxkernels.metal.gpu import Gpu, bind_launch
from mlxkernels.metal.layers import launches, simple_launches
from mlxkernels.metal.layers import rows as layer_rows
from mlxkernels.ops.layers import gated_convolution, lightning

_MOST_KEPT = 16  # elements of the state in a lane, beside as many of a query and of a key


def _supports_convolution(signature: gated_convolution.Signature) -> str | None:
    specs = signature.specs
    return layer_rows.refusal(signature, specs.weight.shape[:1], [specs.convolution])


def _supports_lightning(signature: lightning.Signature) -> str | None:
    _, H, D, _ = signature.results[1].shape
    if reason := layer_rows.refusal(signature, [D]):
        return reason
    if H % signature.options.norm_groups:
        return "the fused step needs norms that span whole heads"
    lanes = launches.lanes_for(D)
    return layer_rows.step_refusal(launches.groups_for(D, lanes), D // lanes, _MOST_KEPT, 2 * D)


def rows(gpu: Gpu) -> list[AnyKernel]:
    convolution = layer_rows.step_row(gated_convolution.OP, _supports_convolution)
    attention = layer_rows.step_row(lightning.OP, _supports_lightning)
    return [
        convolution(bind=partial(bind_launch, simple_launches.convolution_step, gpu)),
        attention(bind=partial(bind_launch, simple_launches.lightning_step, gpu)),
    ]
