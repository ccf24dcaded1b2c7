"""The gated delta layer's rows: one launch for a few tokens, and three stages for any number."""

from functools import partial
from typing import NamedTuple

from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import NARROW_STEP, AnyKernel, Run
from mlxkernels.core.op import Results
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.layers import delta_launches, launches
from mlxkernels.metal.layers import rows as layer_rows
from mlxkernels.ops.gated_delta import declaration as rule
from mlxkernels.ops.layers.delta import APART, JOINED, rule_options
from mlxkernels.ops.layers.delta_inputs import Inputs, Signature, sizes_of


class _Form(NamedTuple):
    """The limits of a fused step."""

    groups: int  # simdgroups in a threadgroup
    kept: int  # elements of the state in a lane
    kept_in_decoding: int  # the same for one token, which takes fewer registers


_WIDE = _Form(launches.MOST_GROUPS, 48, 48)
_NARROW = _Form(8, 64, 72)  # for a GPU that refuses the wide form its 512 threads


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


def _supports_step(form: _Form, signature: Signature) -> str | None:
    if reason := _supports(signature):
        return reason
    _, _, Dk, Dv, per_key = sizes_of(signature.specs, signature.options)
    groups = launches.groups_for(Dv, launches.lanes_for(Dk), form.groups)
    if form is _NARROW and launches.groups_for(Dv, launches.lanes_for(Dk)) <= form.groups:
        return "the heads are too small for the fused step to have a narrow form"
    kept, shared = Dk * Dv // (32 * max(groups, 1)), 2 * Dk + Dv + (Dk if per_key else 4)
    most = form.kept_in_decoding if signature.mean_length == 1 else form.kept
    return layer_rows.step_refusal(groups, kept, most, shared)


def _step(gpu: Gpu, form: _Form, signature: Signature) -> Run[Inputs[Array]]:
    return gpu.bind(signature, delta_launches.step(signature.specs, signature.options, form.groups))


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
        step = layer_rows.step_row(op, partial(_supports_step, _WIDE))
        narrow = layer_rows.step_row(op, partial(_supports_step, _NARROW))
        staged = layer_rows.long_row(op, "staged", "fused kernels around the recurrence")
        found.append(step(bind=partial(_step, gpu, _WIDE)))
        found.append(
            narrow(
                variant=NARROW_STEP,
                summary="the fused step in 256 threads",
                bind=partial(_step, gpu, _NARROW),
            )
        )
        found.append(staged(supports=_supports, bind=partial(_staged, gpu)))
    return found
