// The gated delta rule, token by token: S *= gamma; S += outer(beta (v - S k), k); y = S q.
//
// Grid: x lane, y simdgroup, z head. `Lanes` lanes share a value row, so a simdgroup packs
// 32 / Lanes rows, and a lane keeps at most 32 of its row's channels in registers.
// Tokens go in fours. Lane j of a row loads the value of the j-th and stores its output, so four
// outputs cost three shuffles where separate sums would cost eight.
#include "common.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Owned = (Dk + Lanes - 1) / Lanes;
constexpr bool Even = Dk % Lanes == 0;
const mk::Head head = mk::locate(k_shape, v_shape, offsets, flags, thread_position_in_grid.z);
const int part = thread_index_in_simdgroup % Lanes;
const int channel = part * Owned;
const int row = thread_position_in_grid.y * (32 / Lanes) + thread_index_in_simdgroup / Lanes;
// Lanes past the last row stay for the shuffles, and touch no memory of that row.
const bool real = row < head.rows;
const size_t state_at = head.state + size_t(row) * Dk + channel;

float S[Owned];
MK_UNROLL
for (int i = 0; i < Owned; ++i) {
  const bool stored = real && (head.flags & mk::kHasState) != 0 && (Even || channel + i < Dk);
  S[i] = mk::read_if(stored, state, state_at + i);
}

for (int first = 0; first < head.tokens; first += 4) {
  const uint live = mk::live_bits<4>(head, mask, first);
  const size_t value_at = head.value + (first + part) * head.value_step + row;
  const float value = mk::read_if(real && mk::has_bit(live, part), v, value_at);
  float outputs[4] = {};

  MK_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (!mk::has_bit(live, j)) continue;
    const int t = first + j;
    const size_t key_at = head.key + t * head.key_step + channel;
    const float shared_decay = PerKey ? 1.0f : mk::decay_at<1>(head, gamma, t, 0);

    float key[Owned];
    float recalled = 0.0f, key_squares = 0.0f;
    MK_UNROLL
    for (int i = 0; i < Owned; ++i) {
      const bool inside = Even || channel + i < Dk;
      key[i] = mk::read_if(inside, k, key_at + i);
      S[i] *= PerKey && inside ? mk::decay_at<Dk>(head, gamma, t, channel + i) : shared_decay;
      recalled += S[i] * key[i];
      key_squares += key[i] * key[i];
    }
    const float key_norm = L2Norm ? mk::inverse_norm(mk::group_sum<Lanes>(key_squares)) : 1.0f;
    const float error = mk::group_sum<Lanes>((part == j ? value : 0.0f) - key_norm * recalled);
    const float update =
        error * key_norm * static_cast<float>(beta[head.gate + t * head.gate_step]);

    float query_squares = 0.0f;
    MK_UNROLL
    for (int i = 0; i < Owned; ++i) {
      const float query = mk::read_if(Even || channel + i < Dk, q, key_at + i);
      S[i] += update * key[i];
      outputs[j] += S[i] * query;
      query_squares += query * query;
    }
    if (L2Norm) outputs[j] *= mk::inverse_norm(mk::group_sum<Lanes>(query_squares));
  }

  const float output = mk::transposed_sum<Lanes>(outputs, part) * scale;
  if (real && part < 4 && first + part < head.tokens) y[value_at] = static_cast<Element>(output);
}

MK_UNROLL
for (int i = 0; i < Owned; ++i) {
  if (real && (Even || channel + i < Dk)) new_state[state_at + i] = S[i];
}
