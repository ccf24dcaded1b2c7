"""A library's own way to run each op on Metal, as a row that stands beside our kernels.

It is raced against them at first use, and it takes a call that none of them can.
"""

import enum
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.kernel import STOCK, AnyKernel, AnySignature, Kernel, Run
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.lm.patching import patch_targets
from mlxkernels.ops.attention import declaration as attention
from mlxkernels.ops.attention import inputs as attention_inputs
from mlxkernels.ops.attention.key_ranges import Window
from mlxkernels.ops.common import mamba
from mlxkernels.ops.common.sequence import first_state
from mlxkernels.ops.gated_delta import declaration as gated_delta
from mlxkernels.ops.layers import common, mamba_convolution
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

    def __call__(self, op: AnyOp) -> Sequence[AnyKernel]:
        if op not in _ROWS:
            return []
        refusal, bind = _ROWS[op]
        return [self.row(op, refusal, functools.partial(bind, self))]

    def row(self, op: AnyOp, refusal: Callable[..., Any], bind: Callable[..., Any]) -> AnyKernel:
        return Kernel(
            op=op,
            variant=STOCK,
            summary=f"{self.package.replace('_', '-')}'s own code",
            supports=refusal,
            bind=bind,
            is_raced=lambda call: op is not attention.OP or call.mean_length <= _MOST_RACED_QUERIES,
        )

    def stock(self, module: str, name: str) -> Callable[..., Any]:
        """One of its functions, as it is without the patch."""
        return inspect.unwrap(getattr(patch_targets.module(module, self.package), name))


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


def unmasked_refusal(signature: AnySignature, size: int = 0) -> str | None:
    if signature.specs.mask is not None:
        return "stock lets masked tokens change its states"
    return _refusal(signature, size)


def _bind_convolution(library: Library, signature: mamba_convolution.Signature) -> Run[Any]:
    """A Mamba layer cannot be stopped after its convolution, so these are the MLX ops in it."""
    mx, silu = namespace("mlx"), importlib.import_module("mlx.nn").silu
    heads, shape = signature.options.heads, signature.results[1].shape

    def run(inputs: mamba_convolution.Inputs[Array], cotangents: Results = ()) -> Results:
        xz, weight, bias, window, _ = inputs
        x, _ = mamba_convolution.x_and_z(mx, xz, heads)
        padded = mx.concatenate([mx.zeros(shape, x.dtype) if window is None else window, x], axis=1)
        y = mx.conv1d(padded, weight, groups=shape[2])
        y = silu(y if bias is None else y + bias)
        return y.astype(x.dtype), mx.contiguous(padded[:, x.shape[1] :])

    return run


def _rule_refusal(signature: gated_delta.Signature) -> str | None:
    return _refusal(signature, signature.specs.k.shape[3])


def _bind_rule(library: Library, signature: gated_delta.Signature) -> Run[Any]:
    mx, options, shape = namespace("mlx"), signature.options, signature.results[1].shape
    kernel = library.stock(library.delta_module, "gated_delta_kernel")
    # A vector of unit length has a mean square of one over its size.
    scale = options.scale * shape[3] ** -0.5 if options.qk_l2norm else options.scale

    def run(inputs: gated_delta.Inputs[Array], cotangents: Results = ()) -> Results:
        q, k, v, gamma, beta, state, mask, _ = inputs
        if options.qk_l2norm:
            q, k = (mx.fast.rms_norm(x, None, 1e-6 / shape[3]) for x in (q, k))
            k = k * shape[3] ** -0.5
        q, gamma = q if scale == 1 else q * scale, mx.exp(gamma) if options.log_decay else gamma
        return kernel(q, k, v, gamma, beta, first_state(mx, state, shape), mask)

    return run


def _ssd_refusal(signature: mamba.Signature) -> str | None:
    specs = signature.specs
    if not signature.options.dt_softplus or not specs.D or specs.D.ndim > 1:
        return "stock's scan lacks an option of this call"
    return unmasked_refusal(signature)


def _bind_ssd(library: Library, signature: mamba.Signature) -> Run[Any]:
    """Each library has a kernel for one token that continues a state, and else uses products."""
    is_step = signature.mean_length == 1 and signature.specs.state is not None
    has_kernel = is_step and signature.results[1].shape[3] % _LANES == 0
    scan = library.stock("models.ssm", "ssm_update_kernel" if has_kernel else "ssm_attn")
    mx, gate = namespace("mlx"), common.elementwise(namespace("mlx"), common.gated)
    limits = signature.options.dt_min, signature.options.dt_max

    def run(inputs: mamba.Inputs[Array], cotangents: Results = ()) -> Results:
        x, dt, A, B, C, D, z, dt_bias, state, _, _ = inputs
        dt_bias = mx.zeros_like(A) if dt_bias is None else dt_bias
        y, last = scan(x, mx.log(-A), B, C, D, dt, dt_bias, state, limits)
        return (y if z is None else gate(y, z)).astype(x.dtype), last.astype(mx.float32)

    return run


def _bind_attention(library: Library, signature: attention_inputs.Signature) -> Run[Any]:
    mx, specs, options = namespace("mlx"), signature.specs, signature.options
    attend = library.stock("models.base", "quantized_scaled_dot_product_attention")
    assert specs.k_scales is not None
    settings = (
        _MASKS[options.window],
        specs.q.shape[3] // specs.k_scales.shape[3],
        options.form.bits,
    )
    unused = mx.zeros(specs.q.shape[:3])  # nobody asks for the log-sum-exp

    def run(inputs: attention_inputs.Inputs[Array], cotangents: Results = ()) -> Results:
        keys, values = map(tuple, attention_inputs.stores_of(inputs))
        y = attend(inputs.q.swapaxes(1, 2), keys, values, options.scale, *settings)
        return y.swapaxes(1, 2).astype(inputs.q.dtype), unused

    return run


# For each op, why the library cannot run a call, and how it runs one.
_ROWS: dict[AnyOp, tuple[Callable[..., Any], Callable[..., Run[Any]]]] = {
    gated_delta.OP: (_rule_refusal, _bind_rule),
    ssd.OP: (_ssd_refusal, _bind_ssd),
    mamba_convolution.OP: (unmasked_refusal, _bind_convolution),
    attention.OP: (_refusal, _bind_attention),  # it is handed only calls on mlx-lm's own caches
}
