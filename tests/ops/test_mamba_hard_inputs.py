"""Inputs that have broken other implementations of the two scans."""

import numpy as np
import pytest

from tests.support import arrays
from tests.support.cases import SCAN, SSD, both_scans
from tests.support.targets import AUTOMATIC as TARGETS  # noqa: F401


def with_steps(op, dt, **options):
    """A case whose time steps, after softplus, are all `dt`."""
    case = op.make(**options)
    case["dt"][:], case["dt_bias"][:] = dt + np.log(-np.expm1(-dt)), 0.0
    return case


@both_scans
@pytest.mark.parametrize("dt", [3.0, 10.0, 30.0])
def test_fast_decay(target, op, dt):
    """The gradient of A is then tiny, and must not drown in terms that cancel."""
    case = with_steps(op, dt)
    case["A"][:] = -np.linspace(1, 16, case["A"].shape[-1])
    op.check_gradients(target, case, hard=True)


@both_scans
def test_decay_of_exactly_zero_is_a_clean_reset(target, op):
    case = op.make()
    case["mask"][:, [5, 16]], case["dt"][:, [5, 16]] = True, 1e4
    case["x"][:, [5, 16]] *= 1e-4
    op.check_gradients(target, case, hard=True)
    other = case | {"initial_state": 1e6 * case["initial_state"]}
    np.testing.assert_array_equal(*(target.run(op.function, **c)[0][:, 5:] for c in (case, other)))


@both_scans
def test_no_decay_beside_very_fast_decay(target, op):
    case = with_steps(op, 1.0)
    case["A"][..., ::2], case["A"][..., 1::2] = 0.0, -20.0
    op.check_gradients(target, case, hard=True)


@both_scans
def test_a_tiny_time_step_has_no_floor(target, op):
    case = op.make()
    case["dt"][:], case["initial_state"][:], case["D"][:] = -12.0, 0.0, 0.0
    op.check_gradients(target, case)


@both_scans
def test_gates_far_from_zero(target, op):
    case = op.make()
    case["z"] *= 100
    op.check_gradients(target, case)


@pytest.mark.targets(quick=lambda target: not target.has_gpu_kernels)
@both_scans
def test_the_state_is_not_kept_in_16_bits(target, op):
    case = op.make(T=1, rows=1, dtype="bfloat16", extras=()) | {"mask": None}
    case["x"][:], case["dt"][:], case["A"][:], case["initial_state"][:] = 0, 1, np.log(0.999), 1
    given = arrays.all_to(target.kind, case)
    for _ in range(1000 if not target.jit else 0):
        given["initial_state"] = target.call(op.function, **given)[1]
    if target.jit:  # each of its calls would be traced anew
        many = {name: np.repeat(case[name], 1000, axis=1) for name in ("x", "dt", "B", "C")}
        given["initial_state"] = target.run(op.function, **case | many)[1]
    np.testing.assert_allclose(arrays.to_numpy(given["initial_state"]), 0.999**1000, rtol=1e-4)


def test_the_last_state_includes_a_constant_B(target):
    case = SCAN.make(T=37, B="constant", C="constant")
    case["initial_state"][:] = 0
    _, state = target.run(SCAN.function, **case)
    _, without = target.run(SCAN.function, **case | {"B": np.ones_like(case["B"])})
    target.assert_close([state], [without * case["B"]])


@pytest.mark.full
@pytest.mark.parametrize("size", [8, 32])
def test_axes_of_equal_size(target, size):
    SSD.check_gradients(target, SSD.make(T=size, rows=1, H=8, G=8, P=size, N=size))
    SCAN.check_gradients(target, SCAN.make(T=size, rows=size, D=size, N=size, C="constant"))
