"""A library's own way to run each op on Metal, as a row that stands beside our kernels.

It is raced against them at first use, and it takes a call that none of them can.
"""

import enum
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.core.arrays import Array, Namespace, Spec, namespace
from mlxkernels.core.kernel import STOCK, AnyKernel, AnySignature, Kernel, Run
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.lm.patching import patch_targets
from mlxkernels.ops.attention import declaration as attention
from mlxkernels.ops.attention import inputs as attention_inputs
from mlxkernels.ops.attention.key_ranges import Window
from mlxkernels.ops.common import mamba
from mlxkernels.ops.common.sequence import first_state
from mlxkernels.ops.gated_delta import declaration as gated_delta
from mlxkernels.ops.layers import common, delta, delta_inputs, mamba2, mamba_convolution
from mlxkernels.ops.layers.common import Convolution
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
        if op not in _ROWS:
            return []
        fields = dict(_ROWS[op])
        fields["bind"] = functools.partial(fields["bind"], self)
        return [Kernel(op=op, variant=STOCK, summary=f"{self.title}'s own code", **fields)]

    def stock(self, module: str, name: str) -> Callable[..., Any]:
        """One of its functions, as it is without the patch."""
        function = getattr(patch_targets.module(module, self.package), name)
        return getattr(function, "stock", function)


def has_metal() -> bool:
    return bool(namespace("mlx").metal.is_available())


def _gate(is_silu: bool = True) -> Callable[[Array, Array], Array]:
    """A function of y and z, which makes one launch."""
    fused = common.elementwise(namespace("mlx"), common.gated)
    return lambda y, z: fused(y, z, is_silu)


def _normalized(q: Array, k: Array) -> tuple[Array, Array]:
    """Keys of unit length, and queries that are shorter by the root of their size."""
    rms_norm, size = namespace("mlx").fast.rms_norm, k.shape[-1]
    return rms_norm(q, None, 1e-6 / size) * size**-1, rms_norm(k, None, 1e-6 / size) * size**-0.5


def _gamma(xp: Namespace, A_log: Array, a: Array, dt_bias: Array, bound: float | None) -> Array:
    return xp.exp(delta.log_decay_of(xp, A_log, a, dt_bias, bound))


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


def _convolution(conv: Convolution[Spec], x: Spec) -> Callable[..., tuple[Array, Array]]:
    """A function of x, the weight, the bias and the window, which gives y and the new window."""
    mx, silu = namespace("mlx"), importlib.import_module("mlx.nn").silu
    (shape, dtype), T = conv.window_after(x), x.shape[1]
    keeps_dtype = conv.weight.dtype == dtype and conv.bias in (None, Spec(shape[2:], dtype))

    def convolve(x: Array, weight: Array, bias: Array | None, window: Array | None) -> Any:
        padded = mx.concatenate([mx.zeros(shape, x.dtype) if window is None else window, x], axis=1)
        y = mx.conv1d(padded, weight, groups=shape[2])
        y = silu(y if bias is None else y + bias)
        return y if keeps_dtype else y.astype(x.dtype), mx.contiguous(padded.split([T], axis=1)[1])

    return convolve


def _bind_convolution(library: Library, signature: mamba_convolution.Signature) -> Run[Any]:
    mx, heads, specs = namespace("mlx"), signature.options.heads, signature.specs
    convolve = _convolution(specs.convolution, specs.xz)

    def run(inputs: mamba_convolution.Inputs[Array], cotangents: Results = ()) -> Results:
        xz, weight, bias, window, _ = inputs
        return convolve(mamba_convolution.x_and_z(mx, xz, heads)[0], weight, bias, window)

    return run


def _rule_refusal(signature: gated_delta.Signature) -> str | None:
    return _refusal(signature, signature.specs.k.shape[3])


def _bind_rule(library: Library, signature: gated_delta.Signature) -> Run[Any]:
    mx, options, shape = namespace("mlx"), signature.options, signature.results[1].shape
    kernel = library.stock(library.delta_module, "gated_delta_kernel")
    inverse_root = shape[3] ** -0.5  # with which `_normalized` scales q
    scale = options.scale / inverse_root if options.qk_l2norm else options.scale

    def run(inputs: gated_delta.Inputs[Array], cotangents: Results = ()) -> Results:
        q, k, v, gamma, beta, state, mask, _ = inputs
        if options.qk_l2norm:
            q, k = _normalized(q, k)
        q, gamma = q if scale == 1 else q * scale, mx.exp(gamma) if options.log_decay else gamma
        return kernel(q, k, v, gamma, beta, first_state(mx, state, shape), mask)

    return run


def _delta_layer_refusal(signature: delta_inputs.Signature) -> str | None:
    return _unmasked_refusal(signature, signature.results[-1].shape[3])


def _bind_delta_layer(library: Library, signature: delta_inputs.Signature) -> Run[Any]:
    mx, specs, options = namespace("mlx"), signature.specs, signature.options
    (Hk, Hv, Dk, Dv, per_key), (B, T, _) = delta_inputs.sizes_of(specs, options), specs.b.shape
    keys, values, cuts = (B, T, Hk, Dk), (B, T, Hv, Dv), [Hk * Dk, 2 * Hk * Dk]
    convolutions = list(map(_convolution, specs.convolutions, specs.projections))
    kernel = library.stock(library.delta_module, "gated_delta_kernel")
    gate, decay = _gate(options.silu_gate), common.elementwise(mx, _gamma)

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        inputs, convolved, windows = delta.unpacked(mx, inputs, options), [], []
        for convolve, x, conv in zip(
            convolutions, inputs.projections, inputs.convolutions, strict=True
        ):
            y, window = convolve(x, *conv)
            convolved.append(y)
            windows.append(window)
        q, k, v = mx.split(convolved[0], cuts, axis=2) if len(convolved) == 1 else convolved
        q, k = _normalized(q.reshape(keys), k.reshape(keys))
        gamma = decay(*delta.decay_inputs(inputs, Hv, per_key), options.lower_bound)
        beta = mx.sigmoid(inputs.b)
        beta = beta if options.beta_scale == 1 else beta * options.beta_scale
        state = mx.zeros((B, Hv, Dv, Dk)) if inputs.state is None else inputs.state
        y, state = kernel(q, k, v.reshape(values), gamma, beta, state)
        normed = mx.fast.rms_norm(y, inputs.norm_weight, options.eps).flatten(2)
        return gate(normed, inputs.z), *windows, state

    return run


def _scan_of(library: Library, signature: AnySignature) -> Callable[..., Any]:
    """Each has a kernel for one token that continues a state, and else uses matrix products."""
    is_step = signature.mean_length == 1 and signature.specs.state is not None
    fits = signature.results[-1].shape[3] % _LANES == 0
    return library.stock("models.ssm", "ssm_update_kernel" if is_step and fits else "ssm_attn")


def _ssd_refusal(signature: mamba.Signature) -> str | None:
    specs = signature.specs
    if not signature.options.dt_softplus or not specs.D or specs.D.ndim > 1:
        return "stock's scan lacks an option of this call"
    return _unmasked_refusal(signature)


def _bind_ssd(library: Library, signature: mamba.Signature) -> Run[Any]:
    mx, scan, gate = namespace("mlx"), _scan_of(library, signature), _gate()
    limits = signature.options.dt_min, signature.options.dt_max

    def run(inputs: mamba.Inputs[Array], cotangents: Results = ()) -> Results:
        x, dt, A, B, C, D, z, dt_bias, state, _, _ = inputs
        dt_bias = mx.zeros_like(A) if dt_bias is None else dt_bias
        y, last = scan(x, mx.log(-A), B, C, D, dt, dt_bias, state, limits)
        return (y if z is None else gate(y, z)).astype(x.dtype), last.astype(mx.float32)

    return run


def _bind_mamba2_layer(library: Library, signature: mamba2.Signature) -> Run[Any]:
    mx, scan, gate = namespace("mlx"), _scan_of(library, signature), _gate()
    specs, options = signature.specs, signature.options
    (H, P, G, N), (rows, T, _) = mamba2.sizes_of(specs, options), specs.projected.shape
    convolve = _convolution(specs.convolution, specs.projected)
    limits, values, states = (options.dt_min, options.dt_max), (rows, T, H, P), (rows, T, G, N)

    def run(inputs: mamba2.Inputs[Array], cotangents: Results = ()) -> Results:
        projected, weight, bias, A_log, D, dt_bias, norm_weight, window, state, _ = inputs
        z, mixed, dt = mx.split(projected, [H * P, 2 * H * P + 2 * G * N], axis=2)
        convolved, window = convolve(mixed, weight, bias, window)
        x, B, C = mx.split(convolved, [H * P, H * P + G * N], axis=2)
        x, B, C = x.reshape(values), B.reshape(states), C.reshape(states)
        y, last = scan(x, A_log, B, C, D, dt, dt_bias, state, limits)
        y = y.flatten(2) if options.gate_last else gate(y.flatten(2), z)
        if norm_weight is not None and options.norm_groups == 1:
            y = mx.fast.rms_norm(y, norm_weight, options.eps)
        elif norm_weight is not None:
            y = mx.fast.rms_norm(y.reshape(rows, T, options.norm_groups, -1), None, options.eps)
            y = norm_weight * y.flatten(2)
        y = gate(y, z) if options.gate_last else y
        return y.astype(z.dtype), window, last.astype(mx.float32)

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


_ROWS: dict[AnyOp, dict[str, Any]] = {
    gated_delta.OP: {"supports": _rule_refusal, "bind": _bind_rule},
    delta.JOINED: {"supports": _delta_layer_refusal, "bind": _bind_delta_layer},
    delta.APART: {"supports": _delta_layer_refusal, "bind": _bind_delta_layer},
    ssd.OP: {"supports": _ssd_refusal, "bind": _bind_ssd},
    mamba2.OP: {"supports": _unmasked_refusal, "bind": _bind_mamba2_layer},
    mamba_convolution.OP: {"supports": _unmasked_refusal, "bind": _bind_convolution},
    attention.OP: {
        "supports": _refusal,  # the patch hands over only calls on mlx-lm's own caches
        "bind": _bind_attention,
        "is_raced": lambda signature: signature.mean_length <= _MOST_RACED_QUERIES,
    },
}
