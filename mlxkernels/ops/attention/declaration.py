"""The declaration of attention."""

import math
from collections.abc import Hashable

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Namespace, Spec
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, InputChecker, Op
from mlxkernels.ops.attention.inputs import (
    MAX_TOKENS,
    MIN_KEYS_TO_SPLIT,
    Inputs,
    Options,
    extent,
    results,
)
from mlxkernels.ops.attention.key_ranges import Window
from mlxkernels.ops.attention.reference import blockwise, definition, reference
from mlxkernels.ops.kv_quantize import formats

_FEW_QUERIES = 8
_RACED_KEYS = 4096


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    sizes, bits = checker.sizes, options.form.bits
    checker.match("q")
    checker.not_empty("q", specs.q, 2, "one head and one channel")
    checker.count("the length of q", sizes["Tq"], 0, MAX_TOKENS)
    pages = "B" if specs.table is None else "pages"
    rows = f"{pages} Hk Tk" if options.heads_first else f"{pages} Tk Hk"
    for name, spec, channels in (("k", specs.k, "words" if bits else "D"), ("v", specs.v, "Dv")):
        checker.shape(name, spec, sizes, f"{rows} {channels}")
        checker.dtype(name, spec, ["uint32"] if bits else ACTIVATIONS)
        if not sizes["Hk"] or not sizes[channels]:
            checker.not_empty(name, spec, 0, "one head and one channel")
    if (width := formats.width(specs.k, options.form)) != sizes["D"]:
        raise checker.value_error(f"k holds {width} channels; expected D={sizes['D']}.")
    checker.count("the length of k", sizes["Tk"], 0, MAX_TOKENS)
    checker.multiple("q has {} heads", sizes["H"], "k's {}", sizes["Hk"])


def standardise(
    xp: Namespace, inputs: Inputs[Array], options: Options
) -> tuple[Inputs[Array], Options]:
    if options.scale is None:
        options = options._replace(scale=inputs.q.shape[3] ** -0.5)
    return inputs, options


def when_empty(specs: Inputs[Spec], options: Options) -> tuple[float, float] | None:
    """A query that sees no key gives zero, and a log-sum-exp of minus infinity."""
    has_work = specs.q.size and specs.k.size and extent(specs, options)[1]
    return None if has_work else (0.0, -math.inf)


def no_gradient(specs: Inputs[Spec], options: Options) -> str | None:
    if specs.bias is not None:
        return "Attention with an additive mask cannot be differentiated."
    is_cache = specs.table is not None or options.heads_first
    return "Attention on a cache cannot be differentiated." if is_cache else None


def plan_key(inputs: Inputs[Array], options: Options) -> Hashable:
    """Leaves out how many keys and pages there are, except for what a check or a kernel asks."""
    q, k, v, k_scales, k_biases, v_scales, v_biases, table, ranges, seen, shifts, bias = inputs
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    pages, length, Hk, row = k_shape
    if options.heads_first:
        length, Hk = Hk, length
    positions = length if table is None else length * table.shape[1]
    return (
        *(type(q), type(k), type(v), q.dtype, k.dtype, v.dtype, q_shape, Hk, row, v_shape[3:]),
        k_shape[:3] == v_shape[:3],
        pages if table is None else (pages > 0, table.shape[0], table.size < 8),
        (positions > 0, positions >= q_shape[1], positions >= MIN_KEYS_TO_SPLIT),
        (max(positions, MIN_KEYS_TO_SPLIT).bit_length() + 1) // 2,  # a GPU races at each fourfold
        (length > MAX_TOKENS, positions > MAX_TOKENS),
        (ranges is None, shifts is None),
        None if seen is None else (seen.dtype, seen.shape == (*q_shape[:2], positions)),
        None if bias is None else (bias.dtype, bias.shape == (*q_shape[:3], positions)),
        None if k_scales is None else (k_scales.dtype, k_scales.shape[3]),
        None if v_scales is None else (v_scales.dtype, v_scales.shape[3]),
        None if k_biases is None or v_biases is None else (k_biases.dtype, v_biases.dtype),
    )


def for_race(specs: Inputs[Spec], options: Options) -> Inputs[Spec]:
    """Blank ranges would hide every key. A prefill's time grows evenly with its keys."""
    specs = specs._replace(ranges=None)
    if specs.q.shape[1] <= _FEW_QUERIES or not options.heads_first:
        return specs
    page_size, _ = extent(specs, options)
    kept, changes = min(page_size, _RACED_KEYS), dict[str, Spec]()
    if specs.table is not None:
        B, width = specs.table.shape
        changes["table"] = Spec((B, min(width, _RACED_KEYS // kept)), "int32")
    for name in ("k", "v", "k_scales", "k_biases", "v_scales", "v_biases"):
        if (x := getattr(specs, name)) is not None:
            pages = x.shape[0] if specs.table is None else min(x.shape[0], changes["table"].size)
            changes[name] = Spec((pages, x.shape[1], kept, x.shape[3]), x.dtype)
    return specs._replace(**changes)


def describe(
    B: int, T: int, dtype: str, H: int, Hk: int, D: int, keys: int
) -> tuple[Inputs[Spec], Options]:
    stored, options = Spec((B, keys, Hk, D), dtype), Options(None, Window(None, 0))
    return Inputs(Spec((B, T, H, D), dtype), stored, stored), options


def condition(
    noise: Inputs[HostArray], options: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    """Codes that decode to moderate numbers, shuffled pages, and ranges that end inside them."""
    if options.form.bits:
        greatest = formats.FP8_MAX if options.form.fp8 else 2**options.form.bits
        scales = {name: getattr(noise, name) / greatest for name in ("k_scales", "v_scales")}
        valid = np.uint32(0xF7F7F7F7 if options.form.fp8 else 0xFFFFFFFF)  # e4m3 has two NaNs
        noise = noise._replace(k=noise.k & valid, v=noise.v & valid, **scales)
    if noise.table is not None:
        noise = noise._replace(table=np.resize(random.permutation(len(noise.k)), noise.table.shape))
    if noise.ranges is not None:
        (B, Tq), (_, positions) = noise.q.shape[:2], extent(noise, options)
        first = np.broadcast_to((1 + np.arange(Tq)) % positions, (B, Tq))
        stop = np.minimum(first + 81, positions)
        noise = noise._replace(ranges=np.stack([first, stop], axis=-1))
    return noise


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="attention",
    record=Inputs,
    check=check,
    standardise=standardise,
    results=results,
    result_layouts=("B Tq H Dv", "B Tq H"),
    array_form=blockwise,
    definition=definition,
    when_empty=when_empty,
    no_gradient=no_gradient,
    plan_key=plan_key,
    for_race=for_race,
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        real_sizes={"H": 8, "Hk": 2, "D": 256, "keys": 512},  # Qwen3.5-0.8B
        small_sizes=[{"H": 4, "Hk": 2, "D": 64, "keys": 90}],
        keywords={"causal": True},
    ),
)
