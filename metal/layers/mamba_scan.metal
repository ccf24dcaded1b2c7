// The second half of a Mamba layer: the norms of B and C, the scan and the gate.
//
// Grid: x lane, y simdgroup, z row. `Lanes` lanes share a channel's state, and keep it in registers
// through all the tokens: S = exp(dt A) S + dt x B; y = (C . S + D x) silu(z). The `HeadSize`
// channels of a head share dt, A and D. Without heads, that is one, and each state has its own A.
#include "common.h"

namespace mk {

// This lane's share of B or C, after any norm.
template <int N, int Lanes, bool Normed, typename Pointer>
MK_INLINE void load_projection(thread float* to, Pointer from, const thread float* weights,
                               float eps) {
  constexpr int Owned = N / Lanes;
  load_fours<Owned, Lanes>(to, from);
  if (!Normed) return;
  const float norm = metal::precise::rsqrt(shared_dot<Owned, Lanes>(to, to) / N + eps);
  MK_UNROLL
  for (int i = 0; i < Owned; ++i) to[i] *= norm * weights[i];
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
constexpr int Owned = N / Lanes, Heads = Channels / HeadSize;
const uint index = thread_position_in_grid.y * 32 + thread_index_in_simdgroup;
// Lanes past the last channel stay for the shuffles. They repeat it, and store nothing.
const bool real = index / Lanes < Channels;
const uint c = metal::min(index / Lanes, uint(Channels - 1)), own_run = index % Lanes * 4;
const uint head = c / HeadSize;
const mk::Row row = {thread_position_in_grid.z, T, flags};
const mk::Columns gate_columns = {2 * Channels, GateStart, Block, 2 * Block};
const uint in_state = c * N + own_run;

float S[Owned] = {}, rates[Owned], B_weights[Owned], C_weights[Owned];
if ((flags & mk::kStateGiven) != 0) {
  mk::load_fours<Owned, Lanes>(S, state + size_t(row.index) * (Channels * N) + in_state);
}
if (!ByHead) mk::load_fours<Owned, Lanes>(rates, A_log + in_state);
if (Weighted) mk::load_fours<Owned, Lanes>(B_weights, B_weight + own_run);
if (Weighted) mk::load_fours<Owned, Lanes>(C_weights, C_weight + own_run);
MK_UNROLL
for (int i = 0; i < Owned; ++i) {
  rates[i] = ByHead ? mk::decay_rate(A_log, head) : -metal::precise::exp(rates[i]);
  if (!Weighted) B_weights[i] = C_weights[i] = 1.0f;
}
const float skip = static_cast<float>(D[head]);
const float bias = Biased ? static_cast<float>(dt_bias[head]) : 0.0f;

int t = 0;
for (int piece = 0; piece <= stop_count; ++piece) {
  for (const int end = piece < stop_count ? stops[piece] : T; t < end; ++t) {
    const size_t at = mk::token_at(row, t, Channels) + c;
    const auto pair = projected + mk::token_at(row, t, Width) + (FirstOfB + own_run);
    // A masked token is read and worked out too, so that no load waits for the mask.
    const bool live = mk::is_unmasked(row, mask, t);
    const float value = static_cast<float>(x[at]);
    const float gate = static_cast<float>(xz[mk::element_at(row, t, gate_columns, c)]);
    const float raw = static_cast<float>(dt[mk::token_at(row, t, Heads) + head]) + bias;
    float writing[Owned], reading[Owned];
    mk::load_projection<N, Lanes, Normed>(writing, pair, B_weights, eps);
    mk::load_projection<N, Lanes, Normed>(reading, pair + N, C_weights, eps);
    const float step = mk::limited(mk::softplus(raw), dt_min, dt_max);
    MK_UNROLL
    for (int i = 0; i < Owned; ++i) {
      const float next = metal::precise::exp(step * rates[i]) * S[i] + step * value * writing[i];
      S[i] = live ? next : S[i];
    }
    const float gated = (mk::shared_dot<Owned, Lanes>(S, reading) + skip * value) * mk::silu(gate);
    const float output = live ? gated : 0.0f;
    if (real && own_run == 0) mk::store_floats<1>(&output, y + at);
  }
  const size_t earlier = size_t(row.index) * stop_count + piece;
  device float* to = piece < stop_count ? earlier_state + earlier * (Channels * N)
                                        : new_state + size_t(row.index) * (Channels * N);
  if (real) mk::store_fours<Owned, Lanes>(S, to + in_state);
}
