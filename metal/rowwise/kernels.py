"""The rows of the row-wise kernels. Each is one launch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from mlxkernels.core.arrays import Spec
from mlxkernels.core.kernel import AnyKernel, AnySignature, Kernel, Trial
from mlxkernels.core.op import Role
from mlxkernels.metal.gpu import Gpu, bind_launch
from mlxkernels.metal.launch import LEAST_DEVICE_SIZE, MAX_COUNT, Launch
from mlxkernels.metal.rowwise import launches
from mlxkernels.metal.trials import is_small
from mlxkernels.ops.rowwise import add_norm, norm_rope
from mlxkernels.ops.rowwise.sampling import KEEP_TOP, Logits, Top

_MOST_HEAD_SIZE = 512  # sixteen channels for each lane


def _refusal(x: Spec, most: int) -> str | None:
    if x.shape[-1] > most:
        return f"the Metal kernel takes such rows of up to {most} elements, not {x.shape[-1]}"
    if math.prod(x.shape[:-1]) > MAX_COUNT // 2:
        return f"the Metal kernel takes up to {MAX_COUNT // 2} rows"
    return None


def _supports_sum(signature: add_norm.Signature) -> str | None:
    x = signature.specs.x
    return _refusal(x, launches.most_summed_channels(x.shape[2]))


def _supports_rope(signature: norm_rope.Signature) -> str | None:
    specs = signature.specs
    return _refusal(specs.q, _MOST_HEAD_SIZE) or _refusal(specs.k, _MOST_HEAD_SIZE)


def _supports_top(signature: AnySignature) -> str | None:
    return _refusal(signature.specs.x, launches.MOST_LOGITS)


def _with_few_tokens(signature: AnySignature, B: int = 1) -> Trial:
    """The same inputs are small as in the call itself."""
    tokens = signature.op.given(signature.specs, Role.TOKENS)
    if any(map(is_small, tokens.values())):
        return Trial(signature.specs, signature.options)
    changes = {
        name: Spec((B, LEAST_DEVICE_SIZE, *x.shape[2:]), x.dtype) for name, x in tokens.items()
    }
    return Trial(signature.specs._replace(**changes), signature.options)


def _rope_trial(signature: norm_rope.Signature) -> Trial:
    return _with_few_tokens(signature, B=signature.specs.offset.size)


def _top_trial(signature: AnySignature) -> Trial:
    """In so short a row, rounding is unlikely to move a logit across the threshold."""
    x, top = signature.specs.x, Top(number=20) if signature.options.number else Top(mass=0.5)
    short = Spec((1, 2, 300 + x.shape[2] % 4), x.dtype)
    return Trial(Logits(x if is_small(x) else short), top)


def rows(gpu: Gpu) -> list[AnyKernel]:
    def row(plan: Callable[..., Launch], **rest: Any) -> AnyKernel:
        bind = partial(bind_launch, plan, gpu)
        return Kernel(variant="rows", summary="the Metal kernel", bind=bind, **rest)

    return [
        row(launches.sum_and_norm, op=add_norm.OP, supports=_supports_sum, trial=_with_few_tokens),
        row(launches.norm_and_rope, op=norm_rope.OP, supports=_supports_rope, trial=_rope_trial),
        row(launches.keep_top, op=KEEP_TOP, supports=_supports_top, trial=_top_trial),
    ]
