// Step 3 of backward.h, token by token, for any head size.
//
// Grid: x and y key channel, z span and head. A thread owns one channel of kSpan tokens. For each
// value row in turn it replays its one element of S and of H from the segment's ends to its span.
#include "backward.h"

namespace mk {

constant constexpr int kSpan = 16;

// What one channel sees of a token. A masked token is one that changes nothing.
struct Step {
  float decay, query, key, beta;
};

template <int Width, typename Query, typename Key, typename Gamma, typename Beta>
inline Step step_at(Head head, Query q, Key k, Gamma gamma, Beta beta, int t, int channel,
                    bool live) {
  const size_t at = head.key + t * head.key_step + channel;
  return Step{live ? decay_at<Width>(head, gamma, t, Width == 1 ? 0 : channel) : 1.0f,
              read_if(live, q, at), read_if(live, k, at), beta_at(head, beta, t, live)};
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
constexpr int Width = PerKey ? Dk : 1;
const mk::Span span = mk::locate_span<mk::kSpan>(k_shape, v_shape, offsets, flags, sequences,
                                                 thread_position_in_grid.z);
const mk::Head head = span.head;
const int first = span.first;
const int channel = thread_position_in_grid.y * 32 + thread_position_in_grid.x;
if (first >= head.tokens || channel >= Dk) return;
const int start = first / mk::kSegment * mk::kSegment,
          stop = min(start + mk::kSegment, head.tokens);
const uint live = mk::live_bits<mk::kSpan>(head, mask, first);

float d_query[mk::kSpan] = {}, d_key[mk::kSpan] = {}, d_gate[mk::kSpan] = {};
for (int row = 0; row < head.rows; ++row) {
  const size_t element_at = mk::kept_at<Dk>(head, first) + size_t(row) * Dk + channel;
  float S = states[element_at], H = d_states[element_at];
  for (int t = start; t < first; ++t) {
    const mk::Step x =
        mk::step_at<Width>(head, q, k, gamma, beta, t, channel, mk::is_live(head, mask, t));
    S = S * x.decay + x.beta * errors[head.value + t * head.value_step + row] * x.key;
  }
  for (int t = stop - 1; t >= first + mk::kSpan; --t) {
    if (!mk::is_live(head, mask, t)) continue;
    const mk::Step x = mk::step_at<Width>(head, q, k, gamma, beta, t, channel, true);
    const size_t at = head.value + t * head.value_step + row;
    H = (H + scale * static_cast<float>(dy[at]) * x.query - x.beta * du[at] * x.key) * x.decay;
  }

  float before[mk::kSpan];
  MK_UNROLL
  for (int i = 0; i < mk::kSpan; ++i) {
    before[i] = S;
    if (!mk::has_bit(live, i)) continue;
    const mk::Step x = mk::step_at<Width>(head, q, k, gamma, beta, first + i, channel, true);
    S = S * x.decay + x.beta * errors[head.value + (first + i) * head.value_step + row] * x.key;
  }
  MK_UNROLL
  for (int i = mk::kSpan - 1; i >= 0; --i) {
    if (!mk::has_bit(live, i)) continue;
    const mk::Step x = mk::step_at<Width>(head, q, k, gamma, beta, first + i, channel, true);
    const size_t at = head.value + (first + i) * head.value_step + row;
    const float d_output = scale * static_cast<float>(dy[at]), d_error = x.beta * du[at];
    d_query[i] += S * d_output;
    H += d_output * x.query;
    S = before[i];
    d_key[i] += H * x.beta * errors[at] - S * x.decay * d_error;
    H -= d_error * x.key;
    d_gate[i] += H * S;
    H *= x.decay;
  }
}

MK_UNROLL
for (int i = 0; i < mk::kSpan; ++i) {
  if (first + i >= head.tokens) continue;
  const size_t at = mk::by_head(head, first + i, Dk) + channel;
  dq[at] = d_query[i];
  dk[at] = d_key[i];
  d_decay[at] = d_gate[i];
}
