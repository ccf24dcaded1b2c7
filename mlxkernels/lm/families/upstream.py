"""A library's own way to run each op on Metal, as a row that stands beside our kernels.

It is raced against them at first use, and it takes a call that none of them can. A layer op runs
its own parts, each through the library's function for it.
"""

import enum
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.kernel import STOCK, AnyKernel, AnySignature, Kernel, Run
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.lm.patching import patch_targets
from mlxkernels.ops.attention import declaration as attention
from mlxkernels.ops.attention import inputs as attention_inputs
from mlxkernels.ops.attention.key_ranges import Window
from mlxkernels.ops.causal_conv1d import declaration as causal_conv1d
from mlxkernels.ops.common import mamba
from mlxkernels.ops.common.sequence import first_state
from mlxkernels.ops.gated_delta import declaration as gated_delta
from mlxkernels.ops.layers import common, delta, mamba2, mamba_convolution
from mlxkernels.ops.rowwise import norm
from mlxkernels.ops.ssd import declaration as ssd

_LANES = 32  # the libraries' kernels drop the channels past the last multiple of this
_MOST_RACED_QUERIES = 8  # with more, its attention holds a matrix of scores, however fast it is
_MASKS = {Window(None, None): None, Window(None, 0): "causal"}


class Library(enum.Enum):
    """Whose kernels these are. Called with an op, it gives their row for that op, if any."""

    LM = patch_targets.MLX_LM, "models.gated_delta"
    VLM = patch_targets.MLX_VLM, "models.gated_delta"
    VLM_QWEN = patch_targets.MLX_VLM, "models.qwen3_5.gated_delta"

    __hash__ = object.__hash__  # it is part of every plan's key, and Enum's own hash is slow

    def __init__(self, package: str, delta_module: str) -> None:
        self.package, self.delta_module = package, delta_module

    @property
    def title(self) -> str:
        return self.package.replace("_", "-")

    def __call__(self, op: AnyOp) -> Sequence[AnyKernel]:
        if op not in _REFUSALS:
            return []
        row = Kernel(
            op=op,
            variant=STOCK,
            summary=f"{self.title}'s own code",
            supports=_REFUSALS[op],
            bind=self._bind,
            is_raced=lambda call: op is not attention.OP or call.mean_length <= _MOST_RACED_QUERIES,
        )
        return [row]

    def _bind(self, signature: AnySignature) -> Run[Any]:
        return lambda inputs, cotangents=(): self._run(signature.op, inputs, signature.options)

    def _run(self, op: AnyOp, inputs: Any, options: Any, stops: tuple[int, ...] = ()) -> Results:
        if op.parts is not None:
            return op.parts(namespace("mlx"), self._run, inputs, options)
        return _FUNCTIONS[op](self, inputs, options)

    def stock(self, module: str, name: str) -> Callable[..., Any]:
        """One of its functions, as it is without the patch."""
        function = getattr(patch_targets.module(module, self.package), name)
        return getattr(function, "stock", function)


def has_metal() -> bool:
    return bool(namespace("mlx").metal.is_available())


def _refusal(signature: AnySignature, size: int = 0) -> str | None:
    """The reasons that hold for every op. `size` is that of the state's last axis."""
    if not has_metal():
        return "stock has no Metal kernels here"
    if size % _LANES:
        return f"stock's kernel needs a multiple of {_LANES} channels, not {size}"
    if getattr(signature.specs, "offsets", None) is not None:
        return "stock packs no sequences"
    return None


def _unmasked_refusal(signature: AnySignature, size: int = 0) -> str | None:
    if signature.specs.mask is not None:
        return "stock lets masked tokens change its states"
    return _refusal(signature, size)


def _rule_refusal(signature: AnySignature) -> str | None:
    return _refusal(signature, signature.results[-1].shape[3])


def _delta_layer_refusal(signature: AnySignature) -> str | None:
    return _unmasked_refusal(signature, signature.results[-1].shape[3])


def _ssd_refusal(signature: mamba.Signature) -> str | None:
    if not signature.options.dt_softplus or not signature.specs.D or signature.specs.D.ndim > 1:
        return "stock's scan lacks an option of this call"
    return _unmasked_refusal(signature)


def _gated(y: Array, z: Array | None, is_silu: bool = True) -> Array:
    """The gate, if there is one, makes one launch."""
    return y if z is None else common.elementwise(namespace("mlx"), common.gated)(y, z, is_silu)


def _convolution(
    library: Library, inputs: causal_conv1d.Inputs[Array], options: causal_conv1d.Options
) -> Results:
    mx, (x, weight, bias, window, *_) = namespace("mlx"), inputs
    window = mx.zeros(inputs.results[1].shape, x.dtype) if window is None else window
    padded = mx.concatenate([window, x], axis=1)
    y = mx.conv1d(padded, mx.expand_dims(weight, 2), groups=x.shape[2])
    y = y if bias is None else y + bias
    y = importlib.import_module("mlx.nn").silu(y) if options.silu else y
    return y.astype(x.dtype), mx.contiguous(padded.split([x.shape[1]], axis=1)[1])


def _norm(library: Library, inputs: norm.Inputs[Array], options: norm.Options) -> Results:
    rms_norm, (y, z, weight) = namespace("mlx").fast.rms_norm, inputs
    if weight is not None and weight.ndim > 1:  # MLX's norm has one weight for all heads
        y = weight * rms_norm(y, None, options.eps)
    elif options.eps is not None:
        y = rms_norm(y, weight, options.eps)
    return [_gated(y, z, options.silu_gate).astype(inputs.x.dtype)]


def _rule(
    library: Library, inputs: gated_delta.Inputs[Array], options: gated_delta.Options
) -> Results:
    mx, (q, k, v, gamma, beta, state, mask, _) = namespace("mlx"), inputs
    (B, _, Hv, Dv), Dk, scale = v.shape, k.shape[3], options.scale
    if options.qk_l2norm:  # an RMS norm leaves a length of the root of Dk
        q, k = (mx.fast.rms_norm(x, None, 1e-6 / Dk) for x in (q, k))
        k, scale = k * Dk**-0.5, scale * Dk**-0.5
    q, gamma = q if scale == 1 else q * scale, mx.exp(gamma) if options.log_decay else gamma
    kernel = library.stock(library.delta_module, "gated_delta_kernel")
    return kernel(q, k, v, gamma, beta, first_state(mx, state, (B, Hv, Dv, Dk)), mask)


def _scan(library: Library, inputs: mamba.Inputs[Array], options: mamba.Options) -> Results:
    """Each has a kernel for one token that continues a state, and else uses matrix products."""
    mx, (x, dt, A, B, C, D, z, dt_bias, state, _, _) = namespace("mlx"), inputs
    is_step = x.shape[1] == 1 and state is not None and B.shape[3] % _LANES == 0
    scan = library.stock("models.ssm", "ssm_update_kernel" if is_step else "ssm_attn")
    dt_bias = mx.zeros_like(A) if dt_bias is None else dt_bias
    y, last = scan(x, mx.log(-A), B, C, D, dt, dt_bias, state, (options.dt_min, options.dt_max))
    return _gated(y, z).astype(x.dtype), last.astype(mx.float32)


def _attention(
    library: Library, inputs: attention_inputs.Inputs[Array], options: attention_inputs.Options
) -> Results:
    attend = library.stock("models.base", "quantized_scaled_dot_product_attention")
    q, (keys, values) = inputs.q, map(tuple, attention_inputs.stores_of(inputs))
    assert inputs.k_scales is not None
    mask, group = _MASKS[options.window], q.shape[3] // inputs.k_scales.shape[3]
    y = attend(q.swapaxes(1, 2), keys, values, options.scale, mask, group, options.form.bits)
    unused = namespace("mlx").zeros(q.shape[:3])  # nobody asks for the log-sum-exp
    return y.swapaxes(1, 2).astype(q.dtype), unused


_FUNCTIONS: dict[AnyOp, Callable[[Library, Any, Any], Results]] = {
    causal_conv1d.OP: _convolution,
    norm.OP: _norm,
    gated_delta.OP: _rule,
    ssd.OP: _scan,
    attention.OP: _attention,
}
# The ops that have such a row.
_REFUSALS: dict[AnyOp, Callable[[AnySignature], str | None]] = {
    gated_delta.OP: _rule_refusal,
    delta.JOINED: _delta_layer_refusal,
    delta.APART: _delta_layer_refusal,
    ssd.OP: _ssd_refusal,
    mamba2.OP: _unmasked_refusal,
    mamba_convolution.OP: _unmasked_refusal,
    attention.OP: _refusal,  # the patch hands over only calls on mlx-lm's own caches
}
