"""The gated delta rule on long sequences, large outputs and large offsets."""

import mmap

import jax
import mlx.core as mx
import numpy as np
import pytest

from mlxkernels.metal import launch, sim
from mlxkernels.metal.gated_delta import launches
from mlxkernels.ops.gated_delta.declaration import OP as OP_DECLARATION
from tests.support import arrays
from tests.support.delta_cases import OP, check, make, tokens
from tests.support.oracle import relative_rms
from tests.support.oracles import gated_delta as oracle
from tests.support.targets import targets_of

TARGETS = targets_of("gated_delta_update")


def test_long_prefill(target):
    check(target, make(T=8192, Hv=1))


@pytest.mark.targets(where=lambda target: target.variant == "native")
@pytest.mark.parametrize("dtype", arrays.DTYPES)
def test_a_large_output_is_written_in_full(target, dtype):
    check(target, make(T=1100, Hv=1, Dk=4, Dv=2048, dtype=dtype, masked=True))


@pytest.mark.parametrize("variant", ["sequential", "simdgroup"])
def test_metal_keeps_at_most_a_sixteenth_of_a_state_for_each_token(variant):
    """Counts every buffer that the sweeps and `prepare` hand on to the later kernels."""
    specs, options = OP_DECLARATION.examples.describe(1, 1024, "float32", 16, 32, 128, 128)
    plans = [launches.sweep(variant, specs, options, reverse) for reverse in (False, True)]
    if variant == "simdgroup":
        plans.append(launches.prepare(specs, options, 8, backward=True))
    kept = sum(spec.nbytes for plan in plans for spec in plan.outputs.values())
    assert 0 < kept / (1024 * specs.state.nbytes) <= 1 / 16


def test_cpu_kernel_reads_past_2_to_the_31_elements():
    T, Dk = 2**21 + 16, 1024
    case = make(T=16, Hv=1, Dk=Dk, Dv=1, dtype="float16")
    huge = {"initial_state": case["initial_state"], "mask": np.arange(T)[None] >= T - 16}
    for name in ("q", "k", "v", "gamma", "beta"):
        x = case[name]  # pages that are never touched take no memory
        pages = mmap.mmap(-1, x.nbytes // 16 * T, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
        huge[name] = np.frombuffer(pages, x.dtype).reshape(1, T, *x.shape[2:])
        huge[name][:, -16:] = x
    assert huge["k"].size > 2**31
    with jax.default_device(jax.devices("cpu")[0]):
        y, state = OP(**huge)
    expected = oracle.gated_delta(**tokens(huge, slice(-16, None)))
    assert relative_rms(y[:, -16:], expected[0]) < 1e-3
    assert relative_rms(state, expected[1]) < 1e-5


def test_metal_offsets_are_64_bit():
    B, T, Hk, Hv, D = 70_000, 2**20, 16, 32, 128
    header = launch.expand(launch.FOLDER / "gated_delta" / "chunked.h", set())
    source = """
        const mk::Head head = mk::locate(ks, vs, ks, 0, ks[0] - 1, vs[2] - 1);
        const int t = head.tokens - 1;
        out[0] = mk::offset_of(head.key, t);
        out[1] = mk::offset_of(head.value, t);
        out[2] = mk::offset_of(head.gate, t);
        out[3] = head.token + t;
        device float* states = reinterpret_cast<device float*>(out);
        out[4] = mk::state_after(head, 1, states, states, vs[3] * ks[3]) - states;
        out[5] = mk::span_index<8>(head, t);
    """
    (offsets,) = sim.metal_kernel("offsets", ["ks", "vs"], ["out"], source, header)(
        inputs=[mx.array([B, T, Hk, D]), mx.array([B, T, Hv, D])],
        output_shapes=[(6,)],
        output_dtypes=[mx.uint64],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )
    n, records = B * T, (B * T // 8 + B - 1) * Hv
    last = [(n * Hk - 1) * D, (n * Hv - 1) * D, n * Hv - 1, n - 1, (B * Hv - 1) * D * D]
    assert offsets.tolist() == [*last, records - 1]
