"""A benchmark: the counted work and the generated code of our Metal kernels and of Apple's.

Run `python -m tests.metal.beside_upstream`. It is no test, since upstream may well get faster.
"""

import functools
import re

import mlx.core as mx

import mlxkernels as mk
from mlxkernels.metal import sim
from tests.metal import upstream
from tests.support.attention_shapes import KV_HEADS, paged_launches, zeros
from tests.support.limits import state_width
from tests.support.recurrent_shapes import delta, forward_code, ssd, table_row

# Our kernel, its `chunk_size`, upstream's kernel, and whether the decay is by key.
PAIRS = [("sequential", 1, "packed", False), ("sequential", 1, "one-row", True)]
PAIRS += [("simdgroup", 8, "simdgroup", False), ("nax", 16, "nax", False)]

# MLX's own header needs these two, which the simulator's stand-in for MLX's prelude lacks.
MLX_PRELUDE = """
#define METAL_FUNC inline
template <typename T>
struct Limits {
  static constexpr float finite_min = -3e38f;
};
"""


def mlx_decode(D, G, splits=64):
    """The first pass of MLX's dense decode kernel, with no mask. It is compiled and never run."""
    header = upstream._header(f"{upstream._KERNELS}/sdpa_vector.h", set())
    header = header[: header.index("template <typename T, int D, int V, int G")]
    header = re.sub(r"\[\[buffer\(\d+\)[^\]]*\]\]|\[\[kernel\]\]", "", header)
    for name, value in [("blocks", splits), ("window_size", 0)]:
        header = re.sub(rf"int {name} \[\[.*", f"constexpr int {name} = {value};", header)
    header = header.replace("constant bool has_window", "constant constexpr bool has_window")
    source = """
        sdpa_vector_2pass_1<bfloat16_t, D>(q, k, v, y, sums, tops, n[0], steps[0], steps[1],
            steps[0], steps[1], scale, nullptr, nullptr, n[0], n[0], n[0], nullptr,
            threads_per_threadgroup, thread_position_in_threadgroup, threadgroup_position_in_grid,
            threadgroups_per_grid, thread_index_in_simdgroup);
    """
    names = ["q", "k", "v", "n", "steps", "scale"]
    kernel = sim.metal_kernel(
        "mlx_decode", names, ["y", "sums", "tops"], source, MLX_PRELUDE + header
    )
    with sim.dry_run() as launches:
        kernel(
            inputs=[*[zeros(8, 1, D)] * 3, mx.zeros(1, mx.int32), mx.zeros(2, mx.uint64), 0.1],
            template=[("D", D)],
            grid=(32 * KV_HEADS, G, splits),
            threadgroup=(32, G, 1),
            output_shapes=[(8,)] * 3,
            output_dtypes=[mx.bfloat16, mx.float32, mx.float32],
        )
    return launches[0]


def show_code(title, op, case, variant, run_upstream):
    with sim.dry_run() as launches:
        run_upstream()
    sides = {"ours": forward_code(op, case, variant), "upstream": sim.generated_code(*launches)}
    for side, code in sides.items():
        width = state_width(code, case["initial_state"])
        print(table_row(f"{title}, {side}", code), f"{width} B of state a load |")


def main():
    for variant, chunk_size, name, per_key in PAIRS:
        ours = functools.partial(mk.gated_delta_update, backend="metal-sim", chunk_size=chunk_size)
        print(name, "ours", upstream.counted_work(lambda case, ours=ours: ours(**case), per_key))
        theirs = functools.partial(upstream.run, name)
        print(name, "upstream", upstream.counted_work(theirs, per_key))
        op, case = delta(mx.bfloat16, per_key=per_key)
        show_code(name, op, case, variant, functools.partial(theirs, case))
    op, case = ssd(mx.bfloat16, T=1)
    show_code("SSD step", op, case, "sequential", lambda: upstream.ssm_step(**case))
    ours = paged_launches(256, 8, "bfloat16", "bfloat16", 1)[0]
    for side, launch in (("ours", ours), ("upstream", mlx_decode(256, 8))):
        print(table_row(f"decode attention, {side}", sim.generated_code(launch)))


if __name__ == "__main__":
    main()
