"""flash-linear-attention's delta rules.

`g` is a logarithm, `scale` defaults to `K ** -0.5`, and a state is `[N, HV, K, V]` unless
`state_v_first`, whose older name is `transpose_state_layout`. `A_log`, `dt_bias` and `lower_bound`
need `use_gate_in_kernel`. Each function returns the output, and the last state if
`output_final_state`.
"""

import math
from collections.abc import Sequence

from mlxkernels.compat.fla_call import FlaCall, Result
from mlxkernels.core.arrays import Array
from mlxkernels.ops.common.sequence import sigmoid
from mlxkernels.ops.gated_delta.api import gated_delta_update


def chunk_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    chunk_indices: Array | None = None,
    cp_context: object = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
) -> Result:
    """The gated delta rule with one decay a head: `g` is `[B, T, HV]`."""
    call = _Call("chunk_gated_delta_rule", q, k, v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias)
    call.refuse(chunk_indices=chunk_indices, cp_context=cp_context)
    call.check_hints(chunk_size, (16, 32, 64), cu_seqlens, cu_seqlens_cpu)
    decay = call.log_decay(g, "B T HV", use_gate_in_kernel)
    rate = call.rate(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = call.is_v_first(state_v_first, transpose_state_layout)
    states = initial_state, output_final_state, v_first
    return call.delta_rule(decay, rate, *states, scale, use_qk_l2norm_in_kernel, cu_seqlens)


def fused_recurrent_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    gk: Array | None = None,
    gv: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    *,
    transpose_state_layout: bool | None = None,
) -> Result:
    """The same rule with optional decays `g`, `[B, T, HV]`, and `gk`, `[B, T, HV, K]`."""
    others = {"g": g, "gk": gk, "beta": beta, "A_log": A_log, "dt_bias": dt_bias}
    call = _Call("fused_recurrent_gated_delta_rule", q, k, v, **others)
    call.refuse(gv=gv)
    if g is None and use_gate_in_kernel:
        raise call.check.value_error("use_gate_in_kernel needs g.")
    zeros = call.xp.zeros(v.shape[:3], call.xp.float32)
    decay = call.log_decay(zeros if g is None else g, "B T HV", use_gate_in_kernel)
    if gk is not None:
        call.shapes(gk="B T HV K")
        decay = decay[..., None] + gk.astype(call.xp.float32)
    rate = call.rate(
        zeros + 1 if beta is None else beta, use_beta_sigmoid_in_kernel, allow_neg_eigval
    )
    v_first = call.is_v_first(state_v_first, transpose_state_layout)
    states = initial_state, output_final_state, v_first
    return call.delta_rule(decay, rate, *states, scale, use_qk_l2norm_in_kernel, cu_seqlens)


def chunk_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    cp_context: object = None,
    *,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
) -> Result:
    """Kimi delta attention, with a decay for each key channel: `g` is `[B, T, HV, K]`.

    `disable_recompute` only trades the original's memory for time, so it changes nothing here.
    """
    call = _Call("chunk_kda", q, k, v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias)
    call.refuse(return_intermediate_states=return_intermediate_states, cp_context=cp_context)
    call.check_hints(chunk_size, (32, 64), cu_seqlens, cu_seqlens_cpu)
    if safe_gate and use_gate_in_kernel and (lower_bound is None or not -5 <= lower_bound < 0):
        raise call.check.value_error(f"lower_bound is {lower_bound}; safe_gate expects [-5, 0).")
    # With gates that are already computed, a bound only promises what they hold.
    if safe_gate and not use_gate_in_kernel:
        lower_bound = None  # it then only tells the original's kernel the range of g
    decay = call.log_decay(g, "B T HV K", use_gate_in_kernel, lower_bound)
    rate = call.rate(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = call.is_v_first(state_v_first, transpose_state_layout)
    states = initial_state, output_final_state, v_first
    return call.delta_rule(decay, rate, *states, scale, use_qk_l2norm_in_kernel, cu_seqlens)


def fused_recurrent_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    *,
    transpose_state_layout: bool | None = None,
) -> Result:
    """The same as `chunk_kda`, with the arguments of the original's kernel for decoding."""
    call = _Call("fused_recurrent_kda", q, k, v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias)
    decay = call.log_decay(g, "B T HV K", use_gate_in_kernel, lower_bound)
    rate = call.rate(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = call.is_v_first(state_v_first, transpose_state_layout)
    states = initial_state, output_final_state, v_first
    return call.delta_rule(decay, rate, *states, scale, use_qk_l2norm_in_kernel, cu_seqlens)


class _Call(FlaCall):
    """The steps that the four functions share."""

    def __init__(self, name: str, q: Array, k: Array, v: Array, **others: Array | None) -> None:
        super().__init__(name, {"q": q, "k": k, "v": v}, **others)
        self.shapes(q="B T H K", v="B T HV V")
        self.qkv = q, k, v

    def log_decay(
        self, g: Array, layout: str, is_raw: bool, lower_bound: float | None = None
    ) -> Array:
        xp, check = self.xp, self.check
        A_log, dt_bias = self.arrays["A_log"], self.arrays["dt_bias"]
        self.shape("g", g, layout)
        g = g.astype(xp.float32)
        if not is_raw:
            given = {"A_log": A_log, "dt_bias": dt_bias, "lower_bound": lower_bound}
            if unused := [name for name, x in given.items() if x is not None]:
                raise check.value_error(
                    f"{unused[0]} needs use_gate_in_kernel=True. If g is already the "
                    "logarithm of the decay, leave it out."
                )
            return g
        if A_log is None and lower_bound is None:
            raise check.value_error("use_gate_in_kernel needs A_log.")

        def parameter(name: str, x: Array, shape: Sequence[int]) -> Array:
            if x.size != math.prod(shape):
                raise check.value_error(
                    f"{name} has {x.size} elements; expected {math.prod(shape)}."
                )
            return x.astype(xp.float32).reshape(shape)

        if dt_bias is not None:
            g = g + parameter("dt_bias", dt_bias, g.shape[2:])
        by_head = (g.shape[2], *[1] * (g.ndim - 3))
        speed = 1.0 if A_log is None else xp.exp(parameter("A_log", A_log, by_head))
        if lower_bound is None:
            return -speed * xp.logaddexp(g, 0.0)
        return lower_bound * sigmoid(xp, speed * g)

    def rate(self, beta: Array, is_raw: bool, allow_neg_eigval: bool) -> Array:
        self.shape("beta", beta, "B T HV")
        if allow_neg_eigval and not is_raw:
            raise self.check.value_error("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True.")
        if not is_raw:
            return beta
        return sigmoid(self.xp, beta.astype(self.xp.float32)) * (2 if allow_neg_eigval else 1)

    def delta_rule(
        self,
        decay: Array,
        rate: Array,
        state: Array | None,
        with_state: bool,
        v_first: bool,
        scale: float | None,
        qk_l2norm: bool,
        cu_seqlens: Array | None,
    ) -> Result:
        tokens = *self.qkv, decay, rate
        options = {"qk_l2norm": qk_l2norm, "cu_seqlens": cu_seqlens}
        return self.run(gated_delta_update, tokens, state, with_state, v_first, scale, **options)
