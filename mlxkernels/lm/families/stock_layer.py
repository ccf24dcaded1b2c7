"""A library's own layer, as a row that stands beside our kernels for a layer op.

A layer op does the work between a layer's projections. So the row runs the stock `__call__` on
the module that is being called, with the op's inputs in the place of what it would project.
Each projection thus runs once, a race times only what differs, and the rollback log is the same
whoever wins. A rollback replays that log with the weights that the call had, so it runs our kernels
or the parts, and never the stock layer.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, cast, namespace
from mlxkernels.core.kernel import AnyKernel, AnySignature, Run
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.core.tracing import is_traced, mlx_probe
from mlxkernels.lm.cache.modes import on_trial, set_to
from mlxkernels.lm.families import upstream
from mlxkernels.lm.patching import mlx_lm_private, mlx_vlm_private, patch_targets
from mlxkernels.ops.layers import delta, gated_convolution, lightning, mamba2

running = ContextVar[Any]("running", default=None)  # the patched layer that this thread is in

_STEP_TOKENS = 8

# The input of a layer op that each projection gives. Any other projection is skipped.
_INPUT_OF = {
    **dict.fromkeys(("in_proj_qkv", "in_proj_qkvz", "qkv_proj"), "x"),
    **dict.fromkeys(("in_proj_z", "g_proj", "g_b_proj"), "z"),
    **dict.fromkeys(("in_proj_b", "in_proj_ba", "b_proj"), "b"),
    **dict.fromkeys(("in_proj_a", "a_proj", "f_proj", "f_b_proj"), "a"),
    "q_proj": "q",
    "k_proj": "k",
    "v_proj": "v",
    **dict.fromkeys(("in_proj", "query_key_value"), "projected"),
}
# Each of these keeps something on its module for later calls, which a copy would have to make
# anew at every call. The attribute beside it computes the same, and keeps nothing.
_WITHOUT_MEMORY = {
    mlx_lm_private.COMPILED_STEP: mlx_lm_private.PLAIN_STEP,
    mlx_vlm_private.DECODING_CONVOLUTION: "conv1d",
}


class StockLayer(NamedTuple):
    """Called with an op, it gives the row of this layer for that op, or else the library's."""

    library: upstream.Library
    call: Callable[..., Array]  # the `__call__` that the patch has replaced

    def __call__(self, op: AnyOp) -> Sequence[AnyKernel]:
        if op in (gated_convolution.OP, lightning.OP):
            return [self.library.row(op, _step_refusal, self._bind)]
        if op not in (delta.JOINED, delta.APART, mamba2.OP):
            return self.library(op)
        return [self.library.row(op, _refusal, self._bind)]

    def _bind(self, signature: AnySignature) -> Run[Any]:
        mx, op, specs = namespace("mlx"), signature.op, signature.results
        new_cache = patch_targets.module("models.cache", self.library.package).ArraysCache

        def run(inputs: Any, cotangents: Results = ()) -> Results:
            if (layer := running.get()) is None:  # `mx.vmap` asks once the layer has returned
                assert op.parts is not None
                return op.parts(mx, signature.run_part, inputs, signature.options)
            cache = new_cache(len(op.states))
            cache.cache = [_as_stored(op, getattr(inputs, name)) for name in op.states]
            more = {"offset": inputs.positions[:, 0]} if op is lightning.OP else {}
            with set_to(on_trial, True):
                y = self.call(
                    _without_projections(layer, inputs), inputs[0], mask=None, cache=cache, **more
                )
            results = zip([y, *(_as_stored(op, x) for x in cache.cache)], specs, strict=True)
            return [cast(mx, x, spec.dtype) for x, spec in results]

        return run


def _as_stored(op: AnyOp, state: Any) -> Any:
    """Lightning attention's state is stored transposed. This also turns it back."""
    return state.swapaxes(2, 3) if op is lightning.OP and state is not None else state


def _step_refusal(signature: AnySignature) -> str | None:
    """For the layers whose longer calls run in parts, on our kernels."""
    if signature.mean_length > _STEP_TOKENS:
        return "stock's layer takes only a step"
    if signature.op is lightning.OP and signature.options.rotation is None:
        return "the queries and keys have been turned already"
    if running.get() is None or mlx_probe().may_be_tracing():
        return "the layer's own weights cannot be read here"
    return upstream.unmasked_refusal(signature)


def _refusal(signature: AnySignature) -> str | None:
    if (layer := running.get()) is None or is_traced("mlx", [layer["A_log"]]):
        return "the layer's own weights cannot be read here"
    has_kernel = signature.op is not mamba2.OP or signature.mean_length == 1
    return upstream.unmasked_refusal(signature, signature.results[-1].shape[3] if has_kernel else 0)


def _without_projections(layer: Any, inputs: Any) -> Any:
    """A copy that shares the layer's other parts. It neither trains, nor sums over shards."""
    copy = dict.__new__(type(layer))
    vars(copy).update(vars(layer), sharding_group=None)
    if copy.training:
        copy.eval()  # before it has parts, which this would change too
    for name, part in layer.items():
        if name in _INPUT_OF:
            given = getattr(inputs, _INPUT_OF[name])
            copy[name] = lambda x, given=given: given
        else:
            copy[name] = (lambda x: x) if name.endswith("_proj") or name == "dense" else part
    for name, plain in _WITHOUT_MEMORY.items():
        if hasattr(copy, name):
            vars(copy)[name] = getattr(copy, plain)
    return copy
