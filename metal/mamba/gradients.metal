// The last step of backward.h.
//
// Grid: x lane, y slab, z span. A simdgroup owns a span's tokens for a slab of up to 32 channels
// that read the same B and C, one channel a lane, and takes the N states in turn. It writes its
// share of dA, and of a constant B's or C's gradient, as [span][channels][N], and its share of a
// variable one's as [token][slab][N].
#include "backward.h"

namespace mk {

// Adds to a constant projection's `total`, or stores the slab's sum for a variable one.
inline void add_share(bool is_constant, float share, thread float& total, device float* to,
                      size_t at, uint lane) {
  total += share;
  if (is_constant) return;
  const float sum = simd_sum(share);
  if (lane == 0) to[at] = sum;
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
const mk::Projection writing = mk::projection_of(place, B_groups, channel, channels, N);
const mk::Projection reading = mk::projection_of(place, C_groups, channel, channels, N);
const int first = slot.first, count = place.tokens - first;
const int start = first - first % mk::kSegment,
          end = metal::min(start + mk::kSegment, place.tokens);
const size_t base = place.token * channels + channel, step = channels;

float by_drive[mk::kSpan] = {}, by_decay[mk::kSpan] = {};
for (uint n = 0; n < N; ++n) {
  const float rate = A[size_t(channel) * N + n];
  const size_t kept = mk::kept_at(place, first, channels, N, n, channel);
  float h = mk::read_if(count > 0, states, kept), H = mk::read_if(count > 0, d_states, kept);
  for (int t = start; t < metal::min(first, end); ++t) {
    const size_t at = base + t * step;
    h = metal::precise::exp(dt[at] * rate) * h + u[at] * mk::value_of(B, writing, t, n);
  }
  for (int t = end - 1; t >= first + mk::kSpan; --t) {
    const size_t at = base + t * step;
    H = metal::precise::exp(dt[at] * rate) * (H + g[at] * mk::value_of(C, reading, t, n));
  }

  float before[mk::kSpan];
  MK_UNROLL
  for (int i = 0; i < mk::kSpan; ++i) {
    before[i] = h;
    if (i >= count) continue;
    const size_t at = base + (first + i) * step;
    h = metal::precise::exp(dt[at] * rate) * h + u[at] * mk::value_of(B, writing, first + i, n);
  }

  float rate_total = 0.0f, B_total = 0.0f, C_total = 0.0f;
  MK_UNROLL
  for (int i = mk::kSpan - 1; i >= 0; --i) {
    if (i >= count) continue;
    const int t = first + i;
    const size_t at = base + t * step, share_at = ((place.token + t) * slabs + slab) * N + n;
    H += g[at] * mk::value_of(C, reading, t, n);
    mk::add_share(C_groups == 0, real ? g[at] * h : 0.0f, C_total, dC, share_at, lane);
    mk::add_share(B_groups == 0, real ? u[at] * H : 0.0f, B_total, dB, share_at, lane);
    by_drive[i] += H * mk::value_of(B, writing, t, n);
    H *= metal::precise::exp(dt[at] * rate);
    h = before[i];
    by_decay[i] += H * h * rate;
    rate_total += H * h * dt[at];
  }

  const size_t total_at = (size_t(thread_position_in_grid.z) * channels + channel) * N + n;
  if (real) dA[total_at] = rate_total;
  if (real && B_groups == 0) dB[total_at] = B_total;
  if (real && C_groups == 0) dC[total_at] = C_total;
}

MK_UNROLL
for (int i = 0; i < mk::kSpan; ++i) {
  if (!real || i >= count) continue;
  du[base + (first + i) * step] = by_drive[i];
  d_dt[base + (first + i) * step] = by_decay[i];
}
