// Step 3 of backward.h, token by token, for any head size.
//
// Grid: x and y key channel, z span and head. A thread owns one channel of kSpan tokens. It takes
// `Rows` value rows at a time, and replays their elements of S and of H from the segment's ends to
// its span.
#include "backward.h"

namespace mk {

constant constexpr int kSpan = 8;

// What one channel sees of a live token.
struct Step {
  float decay, query, key, beta;
};

template <int Width, bool Erases, typename Query, typename Key, typename Gamma, typename Beta>
MK_INLINE Step step_at(Head head, Query q, Key k, Gamma gamma, Beta beta, int t, int channel) {
  const size_t key_at = offset_of(head.key, t), gamma_at = offset_of(by_head(head, Width), t);
  Step step = {static_cast<float>((gamma + gamma_at)[Width == 1 ? 0 : channel]),
               static_cast<float>((q + key_at)[channel]), static_cast<float>((k + key_at)[channel]),
               rate_at<Erases>(head, beta, t)};
  make_linear<1>(head, &step.decay);
  return step;
}

// S after a token, from S before it.
template <int Rows>
MK_INLINE Run<Rows> step_forwards(Run<Rows> S, Step x, Run<Rows> errors) {
  MK_UNROLL
  for (int r = 0; r < Rows; ++r) S.at[r] = S.at[r] * x.decay + x.beta * x.key * errors.at[r];
  return S;
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
constexpr int Width = PerKey ? Dk : 1;
typedef mk::Run<Rows> Run;
const uint index = thread_position_in_grid.z, Hv = v_shape[2];
const mk::Span span =
    mk::locate_span<mk::kSpan>(k_shape, v_shape, offsets, flags, sequences, index / Hv, index % Hv);
const mk::Head head = span.head;
const int first = span.first;
const int channel = thread_position_in_grid.y * 32 + thread_position_in_grid.x;
if (first >= head.tokens || channel >= Dk) return;
const int start = first / Segment * Segment;
const int stop = metal::min(start + Segment, head.tokens);
const mk::Chunk chunk = mk::chunk_at<mk::kSpan>(head, mask, first);

float d_query[mk::kSpan] = {}, d_key[mk::kSpan] = {}, d_gate[mk::kSpan] = {};
for (int row = 0; row < head.rows; row += Rows) {
  const size_t element_at = mk::kept_at<Segment, Dk>(head, first) + (row * Dk + channel);
  Run S, H;
  MK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    S.at[r] = (states + element_at)[r * Dk];
    H.at[r] = (d_states + element_at)[r * Dk];
  }
  for (int t = start; t < first; ++t) {
    if (!mk::is_live(head, mask, t)) continue;
    const mk::Step x = mk::step_at<Width, Erases>(head, q, k, gamma, beta, t, channel);
    S = mk::step_forwards(S, x, mk::load_run<Rows>(errors + mk::offset_of(head.value, t) + row));
  }
  for (int t = stop - 1; t >= first + mk::kSpan; --t) {
    if (!mk::is_live(head, mask, t)) continue;
    const mk::Step x = mk::step_at<Width, Erases>(head, q, k, gamma, beta, t, channel);
    const size_t at = mk::offset_of(head.value, t) + row;
    const Run d_outputs = mk::load_run<Rows>(dy + at), d_updates = mk::load_run<Rows>(du + at);
    MK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float erased = Erases ? x.beta * x.key * d_updates.at[r] : 0.0f;
      H.at[r] += scale * x.query * d_outputs.at[r] - erased;
      H.at[r] *= x.decay;
    }
  }

  Run replayed[mk::kSpan + 1] = {S};
  MK_UNROLL
  for (int i = 0; i < mk::kSpan; ++i) {
    replayed[i + 1] = replayed[i];
    if (!mk::has_bit(chunk.live, i)) continue;
    const mk::Step x = mk::step_at<Width, Erases>(head, q, k, gamma, beta, first + i, channel);
    const size_t at = mk::offset_of(head.value, first + i) + row;
    replayed[i + 1] = mk::step_forwards(replayed[i], x, mk::load_run<Rows>(errors + at));
  }
  MK_UNROLL
  for (int i = mk::kSpan - 1; i >= 0; --i) {
    if (!mk::has_bit(chunk.live, i)) continue;
    const mk::Step x = mk::step_at<Width, Erases>(head, q, k, gamma, beta, first + i, channel);
    const size_t at = mk::offset_of(head.value, first + i) + row;
    const Run d_outputs = mk::load_run<Rows>(dy + at), d_updates = mk::load_run<Rows>(du + at);
    const Run error = mk::load_run<Rows>(errors + at);
    MK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float before = replayed[i].at[r], after = replayed[i + 1].at[r];
      const float d_output = scale * d_outputs.at[r], d_error = x.beta * d_updates.at[r];
      d_query[i] += after * d_output;
      H.at[r] += d_output * x.query;
      const float erased = Erases ? before * x.decay * d_error : 0.0f;
      d_key[i] += H.at[r] * x.beta * error.at[r] - erased;
      if (Erases) H.at[r] -= d_error * x.key;
      d_gate[i] += H.at[r] * before;
      H.at[r] *= x.decay;
    }
  }
}

MK_UNROLL
for (int i = 0; i < mk::kSpan; ++i) {
  if (i >= chunk.count) continue;
  const size_t at = mk::offset_of(mk::by_head(head, Dk), first + i) + channel;
  dq[at] = d_query[i];
  dk[at] = d_key[i];
  d_decay[at] = d_gate[i];
}
