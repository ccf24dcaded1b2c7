"""The gated delta layer's rows: one launch for a few tokens, and three stages for any number."""

from functools import partial

from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import AnyKernel, Run
from mlxkernels.core.op import Results
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.layers import delta_launches, launches
from mlxkernels.metal.layers import rows as layer_rows
from mlxkernels.ops.gated_delta import declaration as rule
from mlxkernels.ops.layers.delta import APART, JOINED, rule_options
from mlxkernels.ops.layers.delta_inputs import Inputs, Signature, sizes_of

_MOST_KEPT = 48  # elements of the state in a lane of the step


def _supports(signature: Signature) -> str | None:
    convolutions, (_, _, Dk, Dv, per_key) = (
        signature.specs.convolutions,
        sizes_of(signature.specs, signature.options),
    )
    if any(conv.bias for conv in convolutions):
        return "the fused kernels take no bias in this convolution"
    if len({conv.window is None for conv in convolutions}) > 1:
        return "the fused kernels take all windows or none"
    if Dv > launches.MOST_NORM_SIZE or (per_key and signature.options.interleaved):
        return "the heads do not fit the fused kernels"
    return layer_rows.refusal(signature, [Dk, Dv], convolutions)


def _supports_step(signature: Signature) -> str | None:
    if reason := _supports(signature):
        return reason
    _, _, Dk, Dv, per_key = sizes_of(signature.specs, signature.options)
    groups = launches.groups_for(Dv, launches.lanes_for(Dk))
    kept, shared = Dk * Dv // (32 * max(groups, 1)), 2 * Dk + Dv + (Dk if per_key else 4)
    return layer_rows.step_refusal(groups, kept, _MOST_KEPT, shared)


def _step(gpu: Gpu, signature: Signature) -> Run[Inputs[Array]]:
    return gpu.bind(signature, delta_launches.step(signature.specs, signature.options))


def _staged(gpu: Gpu, signature: Signature) -> Run[Inputs[Array]]:
    specs, options, stops = signature.specs, signature.options, signature.stops
    before = gpu.bind(signature, delta_launches.before_recurrence(specs, options, stops))
    after = gpu.bind(signature, delta_launches.after_recurrence(specs, options))
    settings, count = rule_options(sizes_of(specs, options).Dk), len(specs.convolutions)

    def run(inputs: Inputs[Array], cotangents: Results = ()) -> Results:
        q, k, v, log_decay, beta, *windows = before(inputs)
        given = rule.Inputs(q, k, v, log_decay, beta, inputs.state, inputs.mask)
        y, state, *earlier_state = signature.run_part(rule.OP, given, settings, stops)
        earlier = [*windows[count:], *earlier_state] if stops else []
        return *after(inputs, x=y), *windows[:count], state, *earlier

    return run


def rows(gpu: Gpu) -> list[AnyKernel]:
    """In the order of stepping down."""
    found = []
    for op in (JOINED, APART):
        step = layer_rows.step_row(op, _supports_step)
        staged = layer_rows.long_row(op, "staged", "fused kernels around the recurrence")
        found.append(step(bind=partial(_step, gpu)))
        found.append(staged(supports=_supports, bind=partial(_staged, gpu)))
    return found
