// The last step of backward.h.
//
// Grid: x lane, y slab, z span. A simdgroup owns a span's tokens for a slab of up to 32 channels
// that read the same B and C, one channel a lane, and takes the N states in turn. It writes its
// share of dA, and of a constant B's or C's gradient, as [span][channels][N], and its share of a
// variable one's as [token][slab][N].
#include "backward.h"

namespace mk {

// A span's tokens go in groups, whose loads are under way together.
constant constexpr int kGroup = 4;

// A channel's values at the tokens of a group, and zeros from token `count` on.
template <typename Pointer>
MK_INLINE Run<kGroup> load_group(Pointer from, int step, int count) {
  Run<kGroup> values;
  MK_UNROLL
  for (int j = 0; j < kGroup; ++j) {
    const float value = from[metal::min(j, count - 1) * step];
    values.at[j] = j < count ? value : 0.0f;
  }
  return values;
}

// One state's share of the gradient of B or C.
struct Shares {
  float over_tokens;    // of this lane's channel, for a constant one
  float over_channels;  // of the token whose place in the span is this lane's, for a variable one
};

MK_INLINE void add_share(thread Shares& shares, float share, bool is_own_token) {
  const float sum = simd_sum(share);
  shares.over_tokens += share;
  shares.over_channels = is_own_token ? sum : shares.over_channels;
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
const uint lane = thread_index_in_simdgroup, slab = thread_position_in_grid.y;
const mk::Slot slot =
    mk::slot_of<mk::kSpan>(dt_shape[1], offsets, flags, sequences, 1, thread_position_in_grid.z);
const mk::Place place = slot.place;
const uint channels = dt_shape[2], N = A_shape[1];
const uint per_unit = (unit + 31) / 32, slabs = channels / unit * per_unit;
// Lanes past the slab stay for the sums. They repeat its last channel, and add and store nothing.
const uint within = slab % per_unit * 32 + lane;
const bool real = within < uint(unit);
const uint channel = slab / per_unit * unit + (real ? within : unit - 1);
const size_t totals_at = (size_t(thread_position_in_grid.z) * channels + channel) * N;
const int first = slot.first;

if (first >= place.tokens) {
  for (uint n = 0; real && n < N; ++n) {
    dA[totals_at + n] = 0.0f;
    if (B_groups == 0) dB[totals_at + n] = 0.0f;
    if (C_groups == 0) dC[totals_at + n] = 0.0f;
  }
  return;
}

const mk::Track writing = mk::projection_of(place, B_groups, channel, channels, N);
const mk::Track reading = mk::projection_of(place, C_groups, channel, channels, N);
const mk::Track values = mk::by_head(place, channels);
const int start = first - first % mk::kSegment;
const int end = metal::min(start + mk::kSegment, place.tokens);
const int count = metal::min(mk::kSpan, end - first);
const size_t shares_at = ((place.token + first + lane) * slabs + slab) * N;

int position = first + (count + mk::kGroup - 1) / mk::kGroup * mk::kGroup;
float by_drive[mk::kSpan] = {}, by_decay[mk::kSpan] = {};

for (uint n = 0; n < N; ++n) {
  const float rate = A[channel * N + n];
  const size_t kept = mk::kept_at(place, first, channels, N) + (n * channels + channel);
  float h = states[kept], H = d_states[kept];
  for (int t = start; t < first; ++t) {
    const size_t at = mk::offset_of(values, t) + channel;
    h = metal::precise::exp(dt[at] * rate) * h + u[at] * B[mk::offset_of(writing, t) + n];
  }
  for (int t = end - 1; t >= first + mk::kSpan; --t) {
    const size_t at = mk::offset_of(values, t) + channel;
    H = metal::precise::exp(dt[at] * rate) * (H + g[at] * C[mk::offset_of(reading, t) + n]);
  }

  // `position` walks back through the span and on again. As it is carried along, a compiler cannot
  // work out every group's addresses beforehand, and hold them all in registers.
  float d_state[mk::kSpan] = {};
  MK_UNROLL
  for (int group = mk::kSpan - mk::kGroup; group >= 0; group -= mk::kGroup) {
    if (group >= count) continue;
    position -= mk::kGroup;
    const int left = end - position;
    const size_t at = mk::offset_of(values, position) + channel;
    const auto steps = mk::load_group(dt + at, channels, left);
    const auto signals = mk::load_group(g + at, channels, left);
    const auto readouts =
        mk::load_group(C + mk::offset_of(reading, position) + n, reading.step, left);
    MK_UNROLL
    for (int j = mk::kGroup - 1; j >= 0; --j) {
      d_state[group + j] = H + signals.at[j] * readouts.at[j];
      H = metal::precise::exp(steps.at[j] * rate) * d_state[group + j];
    }
  }

  float rate_total = 0.0f;
  mk::Shares of_B = {}, of_C = {};
  MK_UNROLL
  for (int group = 0; group < mk::kSpan; group += mk::kGroup) {
    if (group >= count) continue;
    const int left = end - position;
    const size_t at = mk::offset_of(values, position) + channel;
    const auto steps = mk::load_group(dt + at, channels, left);
    const auto drives = mk::load_group(u + at, channels, left);
    const auto signals = mk::load_group(g + at, channels, left);
    const auto inputs =
        mk::load_group(B + mk::offset_of(writing, position) + n, writing.step, left);
    position += mk::kGroup;
    MK_UNROLL
    for (int j = 0; j < mk::kGroup; ++j) {
      const int i = group + j;
      const float decayed = metal::precise::exp(steps.at[j] * rate) * h;
      h = decayed + drives.at[j] * inputs.at[j];
      mk::add_share(of_B, real ? drives.at[j] * d_state[i] : 0.0f, int(lane) == i);
      mk::add_share(of_C, real ? signals.at[j] * h : 0.0f, int(lane) == i);
      by_drive[i] += d_state[i] * inputs.at[j];
      by_decay[i] += d_state[i] * decayed * rate;
      rate_total += d_state[i] * decayed * steps.at[j];
    }
  }

  if (real) {
    dA[totals_at + n] = rate_total;
    if (B_groups == 0) dB[totals_at + n] = of_B.over_tokens;
    if (C_groups == 0) dC[totals_at + n] = of_C.over_tokens;
  }
  if (int(lane) < count) {
    if (B_groups != 0) dB[shares_at + n] = of_B.over_channels;
    if (C_groups != 0) dC[shares_at + n] = of_C.over_channels;
  }
}

if (!real) return;
const size_t span_at = mk::offset_of(values, first) + channel;
MK_UNROLL
for (int i = 0; i < mk::kSpan; ++i) {
  if (i >= count) continue;
  (du + span_at)[i * channels] = by_drive[i];
  (d_dt + span_at)[i * channels] = by_decay[i];
}
