"""Long sequences, long loops and large offsets."""

import io
import mmap

import jax
import mlx.core as mx
import numpy as np
import pytest

import mlxkernels as mk
from mlxkernels._explain import validated
from mlxkernels.metal import kernel, sim
from mlxkernels.metal.gated_delta import backward, shared
from tests import arrays, oracle
from tests.gated_delta.cases import OP, check, make, tokens


def test_long_prefill(target):
    check(target, make(T=8192, Hv=1))


@pytest.mark.targets(where=lambda target: target.kind == "mlx")
def test_long_prefill_builds_no_graph_node_for_each_token(target):
    """Metal stops at about 500,000 live buffers, and a model has dozens of layers."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *target.call(OP, **arrays.all_to("mlx", make(T=8192, Hv=1))))
    assert graph.getvalue().count("shape=rectangle") < 2 * 8192


@pytest.mark.targets(where=lambda target: not target.jit)
@pytest.mark.parametrize("steps", [200, pytest.param(20_000, marks=pytest.mark.full)])
def test_decoding_keeps_live_memory_level(target, steps):
    case, levels = arrays.all_to(target.kind, make(T=1, Hv=1)), []
    for _ in range(2):
        for _ in range(steps // 2):
            _, case["initial_state"] = target.call(OP, **case)
            mk.device.synchronize(case["initial_state"])
        mk.device.synchronize()
        mk.device.empty_cache()
        levels.append((mx.get_active_memory(), len(jax.live_arrays())))
    assert levels[0] == levels[1]


@pytest.mark.targets(where=lambda target: target.kind == "mlx")
def test_the_state_keeps_no_larger_buffer_alive(target):
    case = arrays.all_to("mlx", make(T=600))
    mk.device.synchronize()
    mk.device.empty_cache()
    before = mx.get_active_memory()
    state = target.call(OP, **case)[1]
    mx.eval(state)
    mk.device.synchronize()
    mk.device.empty_cache()
    # A GPU's allocator rounds up to a 16 KiB page. The outputs would be 75 KiB.
    assert mx.get_active_memory() - before <= state.nbytes + 16384


@pytest.mark.targets(where=lambda target: target.variant == "native")
@pytest.mark.parametrize("dtype", arrays.DTYPES)
def test_a_large_output_is_written_in_full(target, dtype):
    check(target, make(T=1100, Hv=1, Dk=4, Dv=2048, dtype=dtype, masked=True))


@pytest.mark.parametrize("chunk_size", [1, 8])
def test_metal_keeps_at_most_a_sixteenth_of_a_state_for_each_token(chunk_size, monkeypatch):
    """Counts every buffer that the sweeps and `prepare` hand on to the later kernels."""
    kept = []

    def launch(compiler, file, inputs, outputs, *rest):
        if file.endswith(("sweep", "prepare")):
            kept.extend(4 * np.prod(spec.shape) for spec in outputs.values())
        return [mx.zeros(spec.shape) for spec in outputs.values()]

    for module in (backward, shared):
        monkeypatch.setattr(module, "launch", launch)
    case = arrays.all_to("mlx", make(T=1024, Hk=16, Hv=32, Dk=128, Dv=128))
    call = validated(OP, **case)
    call = call._replace(cotangents=(case["v"], case["initial_state"]))
    backward.run(None, {1: "sequential", 8: "simdgroup"}[chunk_size], call)
    share = sum(kept) / (1024 * case["initial_state"].nbytes)
    print(f"{share:.4f} of a state for each token")
    assert 0 < share <= 1 / 16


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
    assert oracle.relative_rms(y[:, -16:], expected[0]) < 1e-3
    assert oracle.relative_rms(state, expected[1]) < 1e-5


def test_metal_offsets_are_64_bit():
    B, T, Hk, Hv, D = 70_000, 2**20, 16, 32, 128
    header = kernel.expand(kernel._FOLDER / "gated_delta" / "chunked.h", set())
    source = """
        const uint last = ks[0] * vs[2] - 1;
        const mk::Head head = mk::locate(ks, vs, ks, 0, last);
        const int t = head.tokens - 1;
        out[0] = head.key + t * head.key_step;
        out[1] = head.value + t * head.value_step;
        out[2] = head.gate + t * head.gate_step;
        out[3] = head.token + t;
        out[4] = head.state;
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
