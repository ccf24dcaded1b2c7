"""On Metal, top-k and top-p in mlx-lm's sampler run on a kernel that needs no sort."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.core import environment, hardware
from mlxkernels.core.arrays import Array, dtype_name, namespace
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.kernel import AnyKernel, AnySignature, Run
from mlxkernels.core.op import AnyOp
from mlxkernels.core.tracing import compiled_apart, mlx_probe
from mlxkernels.lm.dense import sampler
from mlxkernels.lm.dense.functions import LEAST_VOCABULARY
from mlxkernels.lm.dense.standing_in import as_tokens
from mlxkernels.lm.families.upstream import Library
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching.patch_targets import MLX_LM, Finder, Site
from mlxkernels.ops.rowwise.sampling import KEEP_TOP, Logits, Top
from mlxkernels.runtime import plans
from mlxkernels.runtime.call import Call

# A module that imports a stand-in by name keeps it after the patch has been undone.
is_on = False

_VARIABLE = b"MLXKERNELS_BACKEND"
_MOST_CHOICES = 64  # each request to a server may have settings of its own


def suits_device() -> bool:
    return hardware.mlx_platform() == "metal" or environment.raw_value(_VARIABLE) == b"metal-sim"


class _Filter:
    """One of the two steps. Stock's is compiled, so ours must decide once and be compiled too."""

    def __init__(self, stock: Callable[..., Array], top_of: Callable[..., Top | None]) -> None:
        self._stock, self._top_of = stock, top_of
        self.choice = functools.lru_cache(_MOST_CHOICES, typed=True)(self._choose)

    def _choose(
        self, shape: tuple[int, ...], dtype: Any, amount: float, backend: bytes | None
    ) -> Callable[[Array], Array] | None:
        """None if the kernel cannot take such a call, or has lost its race."""
        mx = namespace("mlx")
        like = mx.zeros(shape, dtype)
        if not suits_device() or dtype_name(like) not in ACTIVATIONS or not like.size:
            return None
        if not shape or shape[-1] < LEAST_VOCABULARY or not (top := self._top_of(like, amount)):
            return None
        inputs = Logits(as_tokens(like))
        plan = plans.find(Call(KEEP_TOP, inputs, top, upstream=self._stock_rows))
        if plan.variant != "rows":
            return None

        def ours(logprobs: Array) -> Array:
            """MLX traces it again for another device, and inside any transformation."""
            if not suits_device() or mlx_probe().is_shapeless():
                return self._stock(logprobs, amount)
            return plan.run(Logits(as_tokens(logprobs)))[0].reshape(shape)

        # The simulator reads its arrays at once, which a compiled function does not allow.
        return ours if plan.explain(inputs).backend == "metal-sim" else compiled_apart(ours)

    def _stock_rows(self, op: AnyOp) -> Sequence[AnyKernel]:
        def bind(signature: AnySignature) -> Run[Any]:
            amount = signature.options.number or signature.options.mass
            return lambda inputs, cotangents=(): [self._stock(inputs.x, amount)]

        return [Library.LM.row(op, lambda signature: None, bind)]


def _stand_in(stock: Callable[..., Array], top_of: Callable[..., Top | None]) -> Any:
    mx, choice, setting = namespace("mlx"), _Filter(stock, top_of).choice, environment.raw_value

    def either(*arguments: Any, **keywords: Any) -> Array:
        if is_on and len(arguments) == 2 and not keywords:  # as mlx-lm calls it
            x, amount = arguments
            is_plain = type(x) is mx.array and type(amount) in (int, float)
            if is_plain and (ours := choice(x.shape, x.dtype, amount, setting(_VARIABLE))):
                return ours(x)
        return stock(*arguments, **keywords)

    return either


def _find() -> Site:
    owner = patch_targets.module("sample_utils")
    changes = []
    for name, top_of in [("apply_top_k", sampler.by_number), ("apply_top_p", sampler.by_mass)]:
        digests.require_definition(owner, name, sampler.DIGESTS[name])
        changes.append((owner, name, _stand_in(getattr(owner, name), top_of)))
    return Site("on Metal, top-k and top-p need no sort", changes)


FINDER = Finder(MLX_LM, _find)
