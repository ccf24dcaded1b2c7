"""The launch plans of LFM2's layer and of lightning attention."""

from mlxkernels.core.arrays import Spec
from mlxkernels.metal.launch import SIMD_WIDTH, Launch, Template, fields, optional, padded
from mlxkernels.metal.layers import launches
from mlxkernels.metal.rowwise.launches import rates_of
from mlxkernels.ops.layers import gated_convolution, lightning


def convolution_step(specs: gated_convolution.Inputs[Spec], options: None) -> Launch:
    (y, window), (D, K, _) = gated_convolution.results(specs, options), specs.weight.shape
    buffers = fields("projected weight") | optional(specs, bias="float32", window=y.dtype)
    return Launch(
        "layers/gated_convolution",
        buffers | launches.located(y, specs.mask, specs.window),
        {"y": y, "new_window": window},
        {"Element": y.dtype, "D": D, "K": K, "Biased": specs.bias is not None},
        (-(-D // (SIMD_WIDTH * launches.RUN)), y.shape[0]),
    )


def lightning_step(specs: lightning.Inputs[Spec], options: lightning.Options) -> Launch:
    (y, state), rotation = lightning.results(specs, options), options.rotation
    B, H, D, _ = state.shape
    heads, tokens, lanes = H // options.norm_groups, launches.step_tokens(y), launches.lanes_for(D)
    groups = launches.groups_for(D, lanes)
    # Threadgroup memory holds the queries and keys of one head for a whole step, or of several
    # heads for one token.
    together = max(n for n in range(1, launches.STEP_TOKENS // tokens + 1) if heads % n == 0)
    buffers = fields("projected z positions slopes norm_weight")
    buffers |= optional(specs, q_weight="float32", k_weight="float32", state="float32")
    buffers |= launches.located(y, specs.mask, None, specs.state)
    buffers |= {name: float(getattr(options, name)) for name in ("scale", "eps", "head_eps")}
    template: Template = {
        "Element": y.dtype,
        "H": H,
        "D": D,
        "Heads": heads,
        "Together": together,
        "Tokens": tokens,
        "Lanes": lanes,
        "Groups": groups,
        "QNormed": specs.q_weight is not None,
        "KNormed": specs.k_weight is not None,
        "Pairs": rotation.dims // 2 if rotation else 0,
        "Traditional": bool(rotation and rotation.traditional),
    }
    return Launch(
        "layers/lightning_step",
        buffers | {"rates": rates_of(rotation) if rotation else padded()},
        {"y": y, "new_state": state},
        template,
        (groups, B * options.norm_groups),
        group=groups,
    )
