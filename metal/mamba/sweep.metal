// One sweep of backward.h. `signal` and `projection` are u and B, or in Reverse g and C.
//
// Grid: x lane, y simdgroup, z sequence. A lane owns one state of one channel.
#include "backward.h"

// ---- Kernel body. MLX writes the signature. ----
const mk::Place place = mk::place_of(dt_shape[1], offsets, flags, 1, thread_position_in_grid.z);
const uint channels = dt_shape[2], N = A_shape[1];
const uint index = thread_position_in_grid.y * 32 + thread_index_in_simdgroup;
const uint n = index / channels, channel = index % channels;
if (n >= N) return;
const size_t state_at = (size_t(place.sequence) * channels + channel) * N + n;
const mk::Projection where = mk::projection_of(place, groups, channel, channels, N);
const float rate = A[size_t(channel) * N + n];

float h = mk::read_if(Reverse || mk::has(place, mk::kHasState), state, state_at);
for (int count = 0; count < place.tokens; ++count) {
  const int t = Reverse ? place.tokens - 1 - count : count;
  if (mk::enters_segment<mk::kSegment, Reverse>(place, t, 1)) {
    kept[mk::kept_at(place, t, channels, N, n, channel)] = h;
  }
  const size_t at = (place.token + t) * channels + channel;
  const float decay = metal::precise::exp(dt[at] * rate);
  const float added = signal[at] * mk::value_of(projection, where, t, n);
  h = Reverse ? decay * (h + added) : decay * h + added;
}
last[state_at] = h;
