// A Mamba-2 layer for up to `Tokens` tokens, from its projection to the input of its gated norm.
// That norm spans the heads, and so needs a launch of its own.
//
// Grid: x lane, y simdgroup, z row and slice. A threadgroup owns `Rows` channels of one head:
//
// 1. Each thread convolves one channel of x, B or C.
// 2. `Lanes` lanes share a channel's state, and keep it in registers through all the tokens:
//    S = exp(dt A) S + dt x B; y = C . S + D x.
#include "mamba2.h"
#include "step.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Owned = N / Lanes, Rows = Groups * 32 / Lanes, Slices = H * P / Rows;
// What threadgroup memory holds for each token, after its B.
constexpr int kReading = N, kValues = 2 * N, kTasks = kValues + Rows;
threadgroup float shared[Tokens * kTasks];

const mk::Mamba2Layout layout = mk::mamba2_layout<H, P, G, N>();
const uint first = thread_position_in_grid.z % Slices * Rows, h = first / P;
const uint index = simdgroup_index_in_threadgroup * 32 + thread_index_in_simdgroup;
const mk::Row row = {thread_position_in_grid.z / Slices, Tokens == 1 ? 1 : T, flags};
const mk::Step step = {row, mk::unmasked_bits<Tokens>(row, mask, 0), kTasks};

// The state is most of the traffic, so its loads start first.
const uint own_row = index / Lanes, own_run = index % Lanes * 4;
const size_t state_at = size_t(thread_position_in_grid.z) * (Rows * N) + (own_row * N + own_run);
float S[Owned] = {};
if ((flags & mk::kStateGiven) != 0) mk::load_fours<Owned, Lanes>(S, state + state_at);

const uint first_of_group = h / (H / G) * N;
const bool leads = first % (H / G * P) == 0;  // the first slice of its group
MK_UNROLL
for (int round = 0; round < kTasks; round += Groups * 32) {
  const uint task = round + index;
  if (task >= kTasks) continue;
  // All three lie in the one stream that starts with x.
  const uint c = task >= kValues    ? first + task - kValues
                 : task >= kReading ? layout.C.first + first_of_group + task - kReading
                                    : layout.B.first + first_of_group + task;
  mk::convolve_step<Tokens, K, Biased>(step, layout.x, c, projected, weight, bias, window,
                                       shared + task, leads || task >= kValues, new_window);
}
const float rate = mk::decay_rate(A_log, h), skip = static_cast<float>(D[h]);
const float step_bias = static_cast<float>(dt_bias[h]);
threadgroup_barrier(metal::mem_flags::mem_threadgroup);

for (int t = 0; t < row.tokens; ++t) {
  float output = 0.0f;
  if (mk::has_bit(step.live, t)) {
    const threadgroup float* token = shared + t * kTasks;
    const float raw = static_cast<float>(projected[mk::element_at(row, t, layout.dt, h)]);
    const float dt = mk::limited(mk::softplus(raw + step_bias), dt_min, dt_max);
    const float decay = metal::precise::exp(dt * rate), x = token[kValues + own_row];
    float factors[Owned];  // B, and then C
    mk::load_fours<Owned, Lanes>(factors, token + own_run);
    MK_UNROLL
    for (int i = 0; i < Owned; ++i) S[i] = decay * S[i] + dt * x * factors[i];
    mk::load_fours<Owned, Lanes>(factors, token + kReading + own_run);
    output = mk::shared_dot<Owned, Lanes>(S, factors) + skip * x;
  }
  if (own_run == 0)
    mk::store_floats<1>(&output, y + mk::token_at(row, t, H * P) + (first + own_row));
}
mk::store_fours<Owned, Lanes>(S, new_state + state_at);
