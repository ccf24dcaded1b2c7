"""Long sequences and long loops."""

import mlx.core as mx
import pytest

import mlxkernels as mk
from tests import arrays
from tests.mamba.cases import every_op, full
from tests.targets import AUTOMATIC as TARGETS  # noqa: F401

pytestmark = every_op


def live_bytes():
    mk.device.synchronize()
    mk.device.empty_cache()
    return mx.get_active_memory()


@pytest.mark.targets(quick=lambda target: target.variant == "native" and target.kind == "mlx")
def test_long_prefill(target, op):
    op.check_gradients(target, op.make(T=8192, rows=1))


@pytest.mark.targets(where=lambda target: target.kind == "mlx")
@pytest.mark.parametrize("steps", [20, full(20_000)])
def test_decoding_keeps_live_memory_level(target, op, steps):
    case, levels = arrays.all_to("mlx", op.make(T=1, rows=1)), []
    for _ in range(2):
        for _ in range(steps // 2):
            case["initial_state"] = target.call(op.function, **case)[1]
            mx.eval(case["initial_state"])
        levels.append(live_bytes())
    assert levels[0] == levels[1]


@pytest.mark.targets(where=lambda target: target.kind == "mlx")
@pytest.mark.parametrize("masked", [False, True])
def test_the_state_keeps_no_larger_buffer_alive(target, op, masked):
    case = arrays.all_to("mlx", op.make(T=250) | ({} if masked else {"mask": None}))
    before = live_bytes()
    state = target.call(op.function, **case)[1]
    mx.eval(state)
    assert live_bytes() - before <= state.nbytes + 16384  # a GPU rounds up to a 16 KiB page
