"""The report on generated code sees what was planted in a kernel."""

import mlx.core as mx
import pytest

from mlxkernels.metal import sim
from tests.support.limits import mean_load_width

pytestmark = pytest.mark.usefixtures("gpu_clang")


def code_of(body):
    """The body runs in a loop, with `at` a lane's own offset, and adds to `total`."""
    source = f"""
        float total = 0.0f;
        for (int t = 0; t < x_shape[0]; ++t) {{
          const size_t at = (t * 96 + thread_position_in_grid.x) * size_t(1024);
          {body}
        }}
        y[thread_position_in_grid.x] = total;
    """
    with sim.dry_run() as launches:
        (y,) = sim.metal_kernel("planted", ["x"], ["y"], source)(
            inputs=[mx.ones((8, 1))],
            output_shapes=[(96,)],
            output_dtypes=[mx.float32],
            grid=(96, 1, 1),
            threadgroup=(32, 1, 1),
        )
    assert not y.any()
    return sim.generated_code(*launches)


def test_neighbouring_loads_are_wide_and_strided_ones_are_not():
    wide = code_of("for (int i = 0; i < 8; ++i) total += x[at + i];")
    assert (wide.simdgroups, wide.spilled_bytes) == (3, 0)
    assert set(wide.main_loop.loads) == {16}
    assert wide.main_loop.divergent_branches == 0
    narrow = code_of("for (int i = 0; i < 8; ++i) total += x[at + 9 * i];")
    assert mean_load_width(narrow.main_loop.loads) == 4
    assert "3 simdgroups" in str(narrow)


def test_a_guard_on_every_element_shows_as_branches_and_waits():
    code = code_of("for (int i = 0; i < 8; ++i) total += total < i ? x[at + i] : 1.0f;")
    assert code.main_loop.divergent_branches == code.main_loop.waits == 8


def test_too_many_live_values_spill():
    body = """
        float kept[COUNT];
        MLX_MTL_PRAGMA_UNROLL for (int i = 0; i < COUNT; ++i) total += kept[i] = x[at + i];
        MLX_MTL_PRAGMA_UNROLL for (int i = 0; i < COUNT; ++i) total *= kept[i];
    """
    few, many = (code_of(body.replace("COUNT", count)) for count in ("64", "160"))
    assert 64 <= few.registers < many.registers == 128
    assert few.spilled_bytes == 0 < many.spilled_bytes


def test_a_kernel_that_does_not_compile_is_named():
    with pytest.raises(sim.SimulatorError, match=r"planted.* does not compile"):
        code_of("no_such_function();")
