"""The code that a GPU's compiler makes of attention and of an append, at real models' sizes.

With `-s` it prints their figures.
"""

import dataclasses
import itertools
from unittest import mock

import mlx.core as mx
import pytest

import mlxkernels as mk
from mlxkernels.kv.cache import FORMATS
from mlxkernels.metal import sim
from mlxkernels.metal.mlx_launch import MetalGpu
from mlxkernels.metal.table import table
from mlxkernels.ops.common import samples
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.validation import validate
from tests.support.attention_shapes import KV_HEADS, mlx_lm_call, paged_launches, zeros
from tests.support.cases import full
from tests.support.limits import assert_within_limits

pytestmark = pytest.mark.all_kernels

# The loop's own exit, a store to threadgroup memory that one lane makes for a few, and the search
# for values that are not finite. All lanes take the first and the last alike.
BRANCHES = 3


def assert_attention_is_tuned(launch, D, rows, bits):
    """The loop reads a run of a key and one of a value. Each lane's share of them is wide loads."""
    code = assert_within_limits(launch, branches=BRANCHES, load_width=3, simdgroups=256)
    key_run = 32 if D >= 128 and rows <= 8 else 16
    loads = code.main_loop.loads
    assert max(loads) == min(key_run * bits // 8, 16)
    # These are the scales and biases, and the loop for other strides, which does not run.
    assert loads[2] <= 8
    assert loads[4] <= (9 if bits == 16 else 3)
    assert code.main_loop.waits <= 7
    assert launch.threadgroup[1] * 32 <= 256


QUICK = [
    (64, 1, "float16", "float32", 1),
    (128, 4, "int4", "bfloat16", 1),
    (128, 4, "int4", "bfloat16", 512),
    (256, 8, "int4", "bfloat16", 1),
    (256, 8, "bfloat16", "bfloat16", 1),
    (256, 16, "fp8", "float32", 1),
    (256, 4, "int8", "bfloat16", 8),
    (256, 8, "int4", "bfloat16", 512),
]
GRID = itertools.product(
    (64, 128, 256), (1, 4, 8, 16), FORMATS, ("bfloat16", "float32"), (1, 8, 512)
)


@pytest.mark.parametrize(
    ("D", "G", "format", "dtype", "Tq"), [x if x in QUICK else full(*x) for x in GRID]
)
def test_attention_on_pages(gpu_clang, D, G, format, dtype, Tq):
    print(f"\nD={D}, G={G}, {format}, {Tq} queries in {dtype}", end="")
    launch = paged_launches(D, G, format, dtype, Tq)[0]
    assert_attention_is_tuned(launch, D, G * Tq, FORMATS[format].bits or 16)


@pytest.mark.parametrize(
    ("D", "bits", "group", "G", "Tq"),
    [
        (D, bits, group, *rows)
        if (D, bits, group, rows[0]) == (256, 4, 64, 4)
        else full(D, bits, group, *rows)
        for D, bits, group in itertools.product((64, 128, 256), (4, 8), (32, 64))
        for rows in [(4, 1), (16, 1), (8, 8), (16, 512)]
    ],
)
def test_attention_on_mlx_lm_s_cache(gpu_clang, D, bits, group, G, Tq):
    with sim.dry_run() as launches:
        dispatch.run(mlx_lm_call(D, G, bits, Tq, group=group))
    assert_attention_is_tuned(launches[0], D, G * Tq, bits)


@pytest.mark.parametrize("D", [256, full(128), full(64)])
@pytest.mark.parametrize("dtype", ["bfloat16", full("float32")])
def test_the_merge_takes_eight_splits_at_a_time(gpu_clang, D, dtype):
    _, merge = paged_launches(D, 8, "int4", dtype, 1)
    code = assert_within_limits(merge, branches=0, load_width=12, simdgroups=16 * D // 16)
    assert code.registers <= 32


ROPES = {"none": None, "halves": mk.Rope(dims=64), "adjacent": mk.Rope(interleaved=True)}
QUICK_APPENDS = [(128, "int4", "bfloat16", "none"), (256, "fp8", "bfloat16", "halves")]
APPENDS = itertools.product((64, 128, 256), FORMATS, ("bfloat16", "float32"), ROPES)


@pytest.mark.parametrize(
    ("D", "format", "dtype", "rope"), [x if x in QUICK_APPENDS else full(*x) for x in APPENDS]
)
def test_an_append(gpu_clang, D, format, dtype, rope):
    cache = mk.KVCache(1, KV_HEADS, D, format=format, rope=ROPES[rope], backend="metal-sim")
    with sim.dry_run() as launches:
        cache.append(*[zeros(512, KV_HEADS, D, dtype)] * 2)
    code = assert_within_limits(launches[0], branches=0, load_width=0)
    assert code.simdgroups == 512 * KV_HEADS * D // (8 * 32)  # no lane is idle
    assert set(code.whole.loads) == {16}
    assert code.whole.divergent_branches <= 2  # around the stores


@pytest.mark.parametrize(("G", "Tq"), [(16, 1), full(4, 8), full(1, 32)])
def test_a_group_of_query_heads_reads_each_key_and_value_once(G, Tq):
    def bytes_read(k):
        with sim.recording() as runs:
            mk.attention(zeros(Tq, G, 256), k, k, num_splits=1, backend="metal-sim")
        return runs[0].counts.device_bytes

    few, more = zeros(128, 1, 256), zeros(256, 1, 256)
    # The rest is strides, which every lane reads for each block of keys.
    assert 1 <= (bytes_read(more) - bytes_read(few)) / (2 * few.nbytes) < 1.2


def trial_programs(call):
    signature, _ = validate(call)
    rows = table(MetalGpu(sim.metal_kernel, has_nax=lambda: False))
    (row,) = (row for row in rows if row.op is call.op)
    specs, options, _ = row.trial(signature)
    with sim.dry_run() as launches:
        inputs = samples.filled(call.op, specs, options).on("mlx")
        row.bind(dataclasses.replace(signature, specs=specs, options=options))(inputs)
    return [launch.program for launch in launches]


def test_a_trial_compiles_the_code_of_every_call_that_shares_its_plan():
    run, first_calls = dispatch.run, {}

    def checked(call):
        with sim.dry_run() as launches:
            results = run(call)
        first = first_calls.setdefault(dispatch.plans.find(call), call)
        assert [launch.program for launch in launches] == trial_programs(first)
        return results

    for keys, (G, Tq) in itertools.product((1, 9, 255, 256, 5000), [(1, 1), (9, 1), (8, 3)]):
        checked(mlx_lm_call(64, G, 4, Tq, keys))
    with mock.patch.object(dispatch, "run", checked):
        for B, D, format in [(1, 2, "float16"), (2, 2, "float16"), (4, 32, "int8")]:
            cache = mk.KVCache(
                B, 1, D, format=format, page_size=2, rope=mk.Rope(), backend="metal-sim"
            )
            for T in (1, 20):
                x = mx.zeros((B, T, 1, D))
                cache.append(x, x)
                cache.attend(x)
                cache.attend(x, num_splits=2)
    assert len(first_calls) > 20


@pytest.mark.full
@pytest.mark.parametrize("D", [128, 256])
def test_dense_decoding_loads_widely(gpu_clang, D):
    code = sim.generated_code(paged_launches(D, 8, "bfloat16", "bfloat16", 1)[0])
    assert max(code.main_loop.loads) >= 16
    assert code.spilled_bytes == 0
