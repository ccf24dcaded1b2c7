// Steps 1 and 2 of backward.h, token by token. `values` is v, or dy in Reverse; `signal` is e, or
// du.
//
// Grid: x lane, y simdgroup, z head. `Lanes` lanes share a value row, as in sequential.metal.
#include "backward.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Owned = (Dk + Lanes - 1) / Lanes;
const mk::Head head = mk::locate(k_shape, v_shape, offsets, flags, thread_position_in_grid.z);
const int part = thread_index_in_simdgroup % Lanes;
const int channel = part * Owned;
const int row = thread_position_in_grid.y * (32 / Lanes) + thread_index_in_simdgroup / Lanes;
const bool real = row < head.rows;
const int owned = !real ? 0 : Dk % Lanes == 0 ? Owned : min(Owned, Dk - channel);
const size_t in_state = size_t(row) * Dk + channel;
const bool stored = Reverse || (head.flags & mk::kHasState) != 0;

float S[Owned];
MK_UNROLL
for (int i = 0; i < Owned; ++i)
  S[i] = mk::read_if(stored && i < owned, state, head.state + in_state + i);

for (int count = 0; count < head.tokens; ++count) {
  const int t = Reverse ? head.tokens - 1 - count : count;
  if (mk::enters_segment<mk::kSegment, Reverse>(head, t, 1)) {
    MK_UNROLL
    for (int i = 0; i < Owned; ++i) {
      if (i < owned) kept[mk::kept_at<Dk>(head, t) + in_state + i] = S[i];
    }
  }

  const size_t value_at = head.value + t * head.value_step + row;
  float result = 0.0f;
  if (mk::is_live(head, mask, t)) {
    const size_t key_at = head.key + t * head.key_step + channel;
    const float value = mk::read_if(real, values, value_at);
    const float shared_decay = PerKey ? 1.0f : mk::decay_at<1>(head, gamma, t, 0);
    float key[Owned];
    MK_UNROLL
    for (int i = 0; i < Owned; ++i) {
      key[i] = mk::read_if(i < owned, k, key_at + i);
      if (Reverse) {
        S[i] += value * scale * mk::read_if(i < owned, q, key_at + i);
      } else {
        S[i] *= PerKey && i < owned ? mk::decay_at<Dk>(head, gamma, t, channel + i) : shared_decay;
      }
      result += S[i] * key[i];
    }
    result = mk::group_sum<Lanes>(result);
    if (!Reverse) result = value - result;

    const float update = (Reverse ? -result : result) * mk::beta_at(head, beta, t, true);
    MK_UNROLL
    for (int i = 0; i < Owned; ++i) {
      S[i] += update * key[i];
      if (!Reverse) continue;
      S[i] *= PerKey && i < owned ? mk::decay_at<Dk>(head, gamma, t, channel + i) : shared_decay;
    }
  }
  if (real && part == 0) signal[value_at] = result;
}

MK_UNROLL
for (int i = 0; i < Owned; ++i) {
  if (i < owned) last[head.state + in_state + i] = S[i];
}
