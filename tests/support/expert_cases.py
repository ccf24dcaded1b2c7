"""Inputs for the router and the chosen experts, in the forms that real models have."""

import mlx.core as mx
import numpy as np

from mlxkernels.core.arrays import Spec
from mlxkernels.ops.experts import chosen, router
from mlxkernels.ops.linear.weights import Layout
from mlxkernels.runtime.call import Call
from tests.support import arrays
from tests.support.oracle import relative_rms
from tests.support.oracles import experts as oracle
from tests.support.rowwise_cases import as_function, noise

# The number of experts, and the options. Without a dtype, the scores have that of the logits.
ROUTERS = {
    "qwen": (70, router.Options(8, "softmax", None, last_wins=True)),
    "unnormalised": (5, router.Options(5, "softmax", None, normalises=False)),
    "deepseek": (72, router.Options(6, "sigmoid", scale=2.5, groups=8, kept_groups=2)),
    "gpt-oss": (32, router.Options(4, "logits", None, last_wins=True)),
}
FOUR_BITS, MXFP4 = Layout("affine", 4, 64), Layout("mxfp4", 4, 32)
EXPERTS = {
    "qwen": chosen.Options(FOUR_BITS),
    "nemotron": chosen.Options(Layout("affine", 8, 32), "relu2"),
    "gpt-oss": chosen.Options(MXFP4, "clamped_swiglu", 0.7, 1.702),
}
REAL = {
    "qwen": (chosen.Sizes(256, 8, 2048, 512, 512), "qwen"),
    "nemotron": (chosen.Sizes(128, 6, 2688, 1856, 3712), "deepseek"),
    "gpt-oss": (chosen.Sizes(32, 4, 2880, 2880, 0), "gpt-oss"),
}
# The hidden values are rounded to the dtype of x, and so is the result.
LIMITS = {"float32": 1e-5, "float16": 5e-4, "bfloat16": 4e-3}


def router_case(form, dtype, T=6):
    """The second row has so few distinct logits and biases that most of its choices are ties."""
    E, options = ROUTERS[form]
    x = noise((2, T, E))
    x[1], x[1, -1] = x[1].round(), 0
    bias = noise(E, seed=1).round() / 8 if options.scoring == "sigmoid" else None
    given = {"x": x.astype(arrays.DTYPES[dtype]), "bias": bias}
    return given, options._replace(dtype=options.dtype or dtype)


def check_router(target, form, dtype):
    given, options = router_case(form, dtype)
    indices, weights = target.run(as_function(router.OP, options), **given)
    expected = oracle.router(**given, options=options)
    assert (indices.dtype, weights.dtype) == (np.uint32, arrays.DTYPES[options.dtype])
    np.testing.assert_array_equal(indices, expected[0])
    target.assert_close([weights], expected[1:])


def experts_case(form, dtype, B=1, T=2, E=3, K=5, D=64, I=64, S=128, options=None):  # noqa: E741
    """Qwen's shared expert has a gate and Nemotron's has none. gpt-oss has biases instead."""
    options, random = options or EXPERTS[form], np.random.default_rng(0)
    (mode, bits, group), to = options.layout, arrays.DTYPES[dtype]
    given = dict.fromkeys(chosen.Inputs._fields)
    given |= {"x": noise((B, T, D), dtype), "weights": random.random((B, T, K)).astype(to)}
    given["indices"] = random.integers(0, E, (B, T, K), np.uint32)
    for prefix, lead, width in [("", (E,), I), ("shared_", (), S)][: 1 if form == "gpt-oss" else 2]:
        for name in ("up", "down") if options.function == "relu2" else ("gate", "up", "down"):
            shape = (*lead, D, width) if name == "down" else (*lead, width, D)
            weight = (random.standard_normal(shape) / shape[-1] ** 0.5).astype(to)
            parts = mx.quantize(arrays.to_library(weight, "mlx"), group, bits, mode)
            for part, x in zip(("codes", "scales", "biases"), parts, strict=False):
                given[f"{prefix}{name}_{part}"] = arrays.to_numpy(x)
            if form == "gpt-oss":
                given[f"{name}_bias"] = random.standard_normal(shape[:-1]).astype(to)
    if form == "qwen":
        given["shared_logit"] = noise((B, T, 1), dtype, seed=1)
    return given, options


def check_experts(target, given, options):
    (y,) = target.run(as_function(chosen.OP, options), **given)
    assert y.dtype == given["x"].dtype
    assert relative_rms(y, oracle.experts(given, options)) < LIMITS[y.dtype.name]


def _in_the_simulator(op, given, options):
    return Call(op, op.record(**arrays.all_to("mlx", given)), options, "metal-sim")


def calls_of_each_form(dtype, T):
    for form in ROUTERS:
        yield _in_the_simulator(router.OP, *router_case(form, dtype, T))
    for form in EXPERTS:
        yield _in_the_simulator(chosen.OP, *experts_case(form, dtype, T=T))


def real_call(model, op, dtype="bfloat16", layout=None):
    """One token at a real model's widths. The number of experts changes no code of theirs."""
    (sizes, routing), options = REAL[model], EXPERTS[model]
    if op == "router":
        options = ROUTERS[routing][1]._replace(top_k=sizes.top_k)
        options = options._replace(dtype=options.dtype or dtype)
        bias = mx.zeros(sizes.experts) if options.scoring == "sigmoid" else None
        inputs = router.Inputs(mx.zeros((1, 1, sizes.experts), getattr(mx, dtype)), bias)
        return Call(router.OP, inputs, options, "metal-sim")
    options, x = options._replace(layout=layout or options.layout), Spec((1, 1, sizes.width), dtype)
    specs = chosen.specs_for(x, sizes._replace(experts=2), options, model == "gpt-oss")
    inputs = specs._make(x and mx.zeros(x.shape, getattr(mx, x.dtype)) for x in specs)
    return Call(chosen.OP, inputs, options, "metal-sim")
