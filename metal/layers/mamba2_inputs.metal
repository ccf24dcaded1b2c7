// All that comes before a Mamba-2 layer's scan: x, B and C, the raw time steps, and the rates.
//
// See spans.h for the grid. After the runs of x, B and C comes a thread for each head.
#include "mamba2.h"
#include "spans.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr uint kInner = H * P, kStates = G * N, kConvolved = kInner + 2 * kStates;
const mk::Mamba2Layout layout = mk::mamba2_layout<H, P, G, N>();
const mk::Task task = mk::task_of(thread_position_in_grid.z, T, flags, stops, stop_count);
const uint index = thread_position_in_grid.y * 32 + thread_index_in_simdgroup, c = 4 * index;

if (c < kInner) {
  mk::convolve_task<K, Biased>(task, layout.x, c, projected, weight, bias, window, mask, x, kInner,
                               new_window, earlier_window);
} else if (c < kInner + kStates) {
  mk::convolve_task<K, Biased>(task, layout.B, c - kInner, projected, weight, bias, window, mask, B,
                               kStates, new_window, earlier_window);
} else if (c < kConvolved) {
  mk::convolve_task<K, Biased>(task, layout.C, c - kInner - kStates, projected, weight, bias,
                               window, mask, C, kStates, new_window, earlier_window);
} else if (index < kConvolved / 4 + H) {
  const uint h = index - kConvolved / 4;
  if (thread_position_in_grid.z == 0) A[h] = mk::decay_rate(A_log, h);
  for (int t = task.first; t < task.end; ++t) {
    dt[mk::token_at(task.row, t, H) + h] = projected[mk::element_at(task.row, t, layout.dt, h)];
  }
}
