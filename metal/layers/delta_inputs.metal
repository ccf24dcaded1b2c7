// All that comes before a gated delta layer's recurrence: q, k, v, the log decay and beta.
//
// See spans.h for the grid. After the runs of q, k and v come threads for the decays and the betas.
#include "delta.h"
#include "spans.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr uint kKeys = Hk * Dk, kValues = Hv * Dv, kConvolved = 2 * kKeys + kValues;
constexpr uint kDecays = PerKey ? Hv * Dk : Hv, kRun = PerKey ? 4 : 1;
const mk::DeltaLayout layout = mk::delta_layout<Form, Hk, Hv, Dk, Dv, PerKey>();
const mk::Task task = mk::task_of(thread_position_in_grid.z, T, flags, stops, stop_count);
const uint index = thread_position_in_grid.y * 32 + thread_index_in_simdgroup, c = 4 * index;

if (c < kKeys) {
  mk::convolve_task<K, false>(task, layout.q, c, q, q_weight, q_weight, q_window, mask, queries,
                              kKeys, new_q_window, earlier_q_window);
} else if (c < 2 * kKeys) {
  mk::convolve_task<K, false>(task, layout.k, c - kKeys, k, k_weight, k_weight, k_window, mask,
                              keys, kKeys, new_k_window, earlier_k_window);
} else if (c < kConvolved) {
  mk::convolve_task<K, false>(task, layout.v, c - 2 * kKeys, v, v_weight, v_weight, v_window, mask,
                              values, kValues, new_v_window, earlier_v_window);
} else if (index < kConvolved / 4 + kDecays / kRun) {
  const uint first = (index - kConvolved / 4) * kRun;
  const float rate = mk::decay_rate(A_log, PerKey ? first / Dk : first);
  float bias[kRun], run[kRun];
  mk::load_floats<kRun>(bias, dt_bias + first);
  for (int t = task.first; t < task.end; ++t) {
    mk::load_floats<kRun>(run, a + mk::element_at(task.row, t, layout.a, first));
    MK_UNROLL
    for (uint i = 0; i < kRun; ++i) {
      run[i] = mk::log_decay_of<Bounded>(run[i] + bias[i], rate, lower_bound);
    }
    mk::store_floats<kRun>(run, log_decay + mk::token_at(task.row, t, kDecays) + first);
  }
} else if (index < kConvolved / 4 + kDecays / kRun + Hv) {
  const uint h = index - (kConvolved / 4 + kDecays / kRun);
  for (int t = task.first; t < task.end; ++t) {
    const float raw = static_cast<float>(b[mk::element_at(task.row, t, layout.b, h)]);
    beta[mk::token_at(task.row, t, Hv) + h] = beta_scale * mk::sigmoid(raw);
  }
}
