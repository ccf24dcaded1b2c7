"""Every C++ kernel, built for aarch64 and run under qemu, against the float64 oracles."""

import pytest

from mlxkernels.portable.backend import _NATIVE
from mlxkernels.portable.cpu import library
from mlxkernels.portable.cpu.bindings import mlx_primitive
from tests.portable.arm import emulator
from tests.support import (
    arrays,
    attention_cases,
    embedding_cases,
    expert_cases,
    kv_cases,
    layer_cases,
    layer_checks,
    linear_cases,
    rowwise_cases,
)
from tests.support.cases import RECURRENT
from tests.support.targets import NATIVE

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not emulator.is_installed(),
        reason="the NEON kernels need qemu-user and g++-aarch64-linux-gnu",
    ),
]

# Sizes that reach paths which the default case of an op does not.
FURTHER_SIZES = {
    "gated_delta_update": [{"per_key": True}, {"Dk": 7, "Dv": 45}, {"Dk": 128, "Dv": 128}],
    "selective_scan": [{"D": 66, "N": 16}],
    "ssd": [{"P": 3, "N": 5}, {"P": 64, "N": 128}],
}


@pytest.fixture(scope="module")
def qemu(tmp_path_factory):
    """Sends every call on MLX arrays to the emulator, and builds nothing for the host."""
    qemu = emulator.Emulator(tmp_path_factory.mktemp("qemu"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlx_primitive, "BINDING", qemu.binding)
        patch.setattr(library, "build_or_error", lambda schemas, binding: None)
        yield qemu


def check_recurrence(name, dtype, is_backward):
    (op,) = (op for op in RECURRENT if str(op) == name)
    cases = [op.make(dtype=dtype), op.make(T=1, dtype=dtype), op.packed([0, 3, 3, 70], dtype=dtype)]
    cases += [op.make(dtype=dtype, **sizes) for sizes in FURTHER_SIZES.get(name, [])]
    check = op.check_gradients if is_backward else op.check
    for case in cases:
        check(NATIVE, case)


def check_attention(name, dtype, is_backward):
    for case in [
        attention_cases.make(dtype=dtype, causal=True, softcap=2.0),
        attention_cases.make(1, 239, dtype=dtype, num_splits=5),
        attention_cases.make(9, 50, D=7, Dv=45, dtype=dtype, window=(9, 4)),
        attention_cases.packed([0, 9, 60], [0, 40, 90], D=128, dtype=dtype, causal=True),
    ]:
        attention_cases.check(NATIVE, case, gradients=is_backward)


def check_cache(name, dtype, is_backward):
    """In every format, what is stored stands for what was given, and attention reads it."""
    for format in kv_cases.ERRORS:
        kv_cases.check_ragged_prefill_and_decode(NATIVE, format, dtype, Hk=2, page_size=16)


def check_linear(name, dtype, is_backward):
    for layout in linear_cases.ONE_FOR_EACH_KERNEL:
        linear_cases.check_sample(dtype, layout)


def check_rowwise(name, dtype, is_backward):
    rowwise_cases.check_sample(name, dtype)


def check_embedding(name, dtype, is_backward):
    embedding_cases.check(NATIVE, dtype, bits=3, group=32)


def check_router(name, dtype, is_backward):
    for form in expert_cases.ROUTERS:
        expert_cases.check_router(NATIVE, form, dtype)


def check_experts(name, dtype, is_backward):
    for form in expert_cases.EXPERTS:
        expert_cases.check_experts(NATIVE, *expert_cases.experts_case(form, dtype, T=9))


def check_layer(name, dtype, is_backward):
    for make in (layer_cases.FORMS | layer_cases.RWKV).values():
        if (layer := make(dtype=dtype)).op.name == name:
            layer_checks.check_on_the_cpu(layer, layer_checks.LIMITS[dtype])


CHECKS = {"attention": check_attention, "kv_quantize": check_cache, "linear": check_linear}
CHECKS |= {"router": check_router, "experts": check_experts, "embedding": check_embedding}
CHECKS |= dict.fromkeys(map(str, RECURRENT), check_recurrence)
CHECKS |= dict.fromkeys(rowwise_cases.NAMES, check_rowwise)


@pytest.mark.parametrize("dtype", arrays.DTYPES)
@pytest.mark.parametrize("native", _NATIVE, ids=lambda x: f"{x.op.name}-{x.direction}")
def test_a_kernel_agrees_with_its_oracle(qemu, native, dtype):
    check = CHECKS.get(native.op.name, check_layer)
    qemu.ran.clear()
    check(native.op.name, dtype, native.direction == "backward")
    assert qemu.ran >= set(native.schemas)


@pytest.mark.parametrize("core", ["neoverse-n1", "max"], ids=["dotprod", "i8mm"])
@pytest.mark.parametrize("layout", linear_cases.ONE_FOR_EACH_KERNEL[1:], ids=str)
def test_the_instructions_for_eight_bits(qemu, monkeypatch, core, layout):
    monkeypatch.setattr(qemu, "core", core)
    for T, N in linear_cases.SAMPLE_SIZES:
        linear_cases.check_eight_bits(layout, T, N)
