"""The gated delta layer: convolution, gates, norms of q and k, the recurrence, and a gated norm."""

from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Namespace, Spec, dtype_name, float32, present
from mlxkernels.core.op import IN_PARTS, Examples, InputChecker, Op, Results, RunPart
from mlxkernels.ops.gated_delta import declaration as rule
from mlxkernels.ops.layers import common
from mlxkernels.ops.layers.common import by_head, elementwise, flat, without_masked
from mlxkernels.ops.layers.delta_inputs import Apart, Inputs, Joined, Options, results, sizes_of
from mlxkernels.ops.rowwise import norm


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    for name in ["weight"] if isinstance(specs, Joined) else ["q_weight", "k_weight", "v_weight"]:
        common.check_convolution(checker, name)
    Hk, Hv, Dk, Dv, per_key = sizes_of(specs, options)
    checker.multiple("the layer has {} value heads", Hv, "its {} key heads", Hk)
    sizes = checker.sizes
    widths = {"keys": Hk * Dk, "values": Hv * Dv, "C": 2 * Hk * Dk + Hv * Dv}
    if Dk < 1 or any(sizes.get(name, width) != width for name, width in widths.items()):
        raise checker.value_error(
            f"the convolution does not fit {Hk} key heads and {Hv} value heads of {Dv}."
        )
    sizes |= widths | {"Hv": Hv, "Dk": Dk, "Dv": Dv, "decays": Hv * Dk if per_key else Hv}
    sizes["projected"] = widths["C"] + (Hv * Dv if options.interleaved else 0)
    sizes["betas"] = 2 * Hv if options.interleaved else Hv
    if len({x.dtype for x in specs.projections}) > 1:
        checker.casts |= dict.fromkeys(("q", "k", "v"), "float32")


def _unpacked(xp: Namespace, inputs: Inputs[Array], options: Options) -> Inputs[Array]:
    """The inputs as they would be if they were not interleaved."""
    if not options.interleaved:
        return inputs
    assert isinstance(inputs, Joined)
    Hk, Hv, Dk, Dv, _ = sizes_of(inputs, options)
    cuts = [Dk, 2 * Dk, 2 * Dk + Hv // Hk * Dv]
    q, k, v, z = map(flat, xp.split(by_head(inputs.x, Hk), cuts, axis=3))
    b, a = map(flat, xp.split(by_head(inputs.b, Hk), 2, axis=3))
    return inputs._replace(x=xp.concatenate([q, k, v], axis=2), z=z, b=b, a=a)


def rule_options(Dk: int) -> rule.Options:
    return rule.Options(log_decay=True, scale=Dk**-0.5, qk_l2norm=True)


def _log_decay(
    xp: Namespace, A_log: Array, a: Array, dt_bias: Array, lower_bound: float | None
) -> Array:
    rates, step = common.decay_rates(xp, A_log), a.astype(xp.float32) + dt_bias
    if lower_bound is None:
        return rates * xp.logaddexp(step, 0.0)
    return lower_bound * common.logistic(xp, -rates * step)


def _beta(xp: Namespace, b: Array, scale: float) -> Array:
    return scale * common.logistic(xp, b)


def parts(xp: Namespace, run: RunPart, inputs: Inputs[Array], options: Options) -> Results:
    inputs, mask = _unpacked(xp, inputs, options), inputs.mask
    Hk, Hv, Dk, _, per_key = sizes_of(inputs, options)
    pairs = zip(inputs.projections, inputs.convolutions, strict=True)
    convolved, windows = zip(*(common.convolve(run, *pair, mask) for pair in pairs), strict=True)
    if len(convolved) == 1:
        convolved = xp.split(convolved[0], [Hk * Dk, 2 * Hk * Dk], axis=2)
    q, k, v = map(by_head, convolved, (Hk, Hk, Hv))

    a, b, z = (without_masked(xp, x, mask) for x in present([inputs.a, inputs.b, inputs.z]))
    A_log, dt_bias = inputs.A_log.reshape(Hv), inputs.dt_bias
    if per_key:
        A_log, a, dt_bias = A_log[:, None], by_head(a, Hv), dt_bias.reshape(Hv, Dk)
    log_decay = elementwise(xp, _log_decay)(A_log, a, dt_bias, options.lower_bound)
    beta = elementwise(xp, _beta)(b, options.beta_scale)
    given = rule.Inputs(q, k, v, log_decay, beta, inputs.state, mask)
    y, state = run(rule.OP, given, rule_options(Dk))

    settings = norm.Options(options.eps, "silu" if options.silu_gate else "sigmoid", dtype_name(y))
    (output,) = run(norm.OP, norm.Inputs(y, by_head(z, Hv), inputs.norm_weight), settings)
    return flat(output), *windows, state


def _describe_apart(
    B: int, T: int, dtype: str, Hk: int, Hv: int, Dk: int, Dv: int, per_key: int
) -> tuple[Apart[Spec], Options]:
    def spec(*shape: int) -> Spec:
        return Spec(shape, dtype)

    widths, decays = (Hk * Dk, Hk * Dk, Hv * Dv), Hv * Dk if per_key else Hv
    q, k, v, z, b, a = (spec(B, T, width) for width in (*widths, Hv * Dv, Hv, decays))
    q_weight, k_weight, v_weight = (spec(width, 4, 1) for width in widths)
    q_window, k_window, v_window = (spec(B, 3, width) for width in widths)
    specs = Apart(
        *(q, k, v, z, b, a, q_weight, None, k_weight, None, v_weight, None),
        *(float32(Hv), spec(decays), spec(Dv), q_window, k_window, v_window),
        float32(B, Hv, Dv, Dk),
    )
    return specs, Options(Hk, 1e-6, silu_gate=not per_key)


def _describe_joined(B: int, T: int, dtype: str, **sizes: int) -> tuple[Joined[Spec], Options]:
    apart, options = _describe_apart(B, T, dtype, **sizes)
    C = sum(x.shape[2] for x in apart.projections)
    x, weight, window = (Spec(shape, dtype) for shape in ((B, T, C), (C, 4, 1), (B, 3, C)))
    parameters = apart.A_log, apart.dt_bias, apart.norm_weight
    return Joined(
        x, apart.z, apart.b, apart.a, weight, None, *parameters, window, apart.state
    ), options


def condition(
    noise: Inputs[HostArray], options: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    """Decay so slow that the carried state matters."""
    return noise._replace(A_log=0.2 * noise.A_log, dt_bias=0.2 * noise.dt_bias - 4)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    Hk, Hv, Dk, Dv, _ = sizes_of(inputs, options)
    pairs = zip(inputs.projections, inputs.convolutions, strict=True)
    convolved, windows = zip(*(common.convolution_reference(*pair) for pair in pairs), strict=True)
    B, T, _ = inputs.b.shape
    q, k, v = np.split(np.concatenate(convolved, axis=2), [Hk * Dk, 2 * Hk * Dk], axis=2)
    q, k = (common.norm_reference(x.reshape(B, T, Hk, Dk), 1e-6 / Dk) for x in (q, k))
    steps = np.logaddexp(inputs.dt_bias + np.array(inputs.a), 0).reshape(B, T, Hv, -1)
    gamma, beta = np.exp(-np.exp(inputs.A_log)[:, None] * steps), common.sigmoid_reference(inputs.b)
    given = rule.Inputs(q / Dk, k / Dk**0.5, v.reshape(B, T, Hv, Dv), gamma, beta, inputs.state)
    y, state = rule.reference(given, rule.Options())
    z, normed = np.array(inputs.z), common.norm_reference(y, options.eps) * inputs.norm_weight
    gate = common.sigmoid_reference(z) * (z if options.silu_gate else 1)
    return [normed.reshape(z.shape) * gate, *windows, state]


def _declare(
    name: str, record: Any, describe: Any, per_key: int, Hk: int
) -> Op[Inputs[Array], Inputs[Spec], Options]:
    return Op(
        name=name,
        record=record,
        check=check,
        results=results,
        **common.made_of(parts),
        examples=Examples(
            describe=describe,
            condition=condition,
            reference=reference,
            real_sizes={"Hk": Hk, "Hv": 32, "Dk": 128, "Dv": 128, "per_key": per_key},
            small_sizes=[{"Hk": 1, "Hv": 2, "Dk": 32, "Dv": 16, "per_key": per_key}],
        ),
        # Whoever prefers a kernel of the recurrence gets it, which rules out the fused step.
        variant_variables=rule.OP.variant_variables,
        variant_names=dict.fromkeys(rule.OP.variant_names, IN_PARTS),
    )


JOINED = _declare("delta_layer", Joined, _describe_joined, per_key=0, Hk=16)  # Qwen3.5-4B
APART = _declare("delta_layer_apart", Apart, _describe_apart, per_key=1, Hk=32)  # Kimi Linear
