// One sweep of backward.h. `signal` and `projection` are u and B, or in Reverse g and C.
//
// Grid: x lane, y simdgroup, z sequence. `Lanes` lanes share a channel, as in sequential.metal.
#include "../shares.h"
#include "backward.h"

// ---- Kernel body. MLX writes the signature. ----
typedef mk::Share<N, Lanes> Share;
const mk::Place place = mk::place_of(dt_shape[1], offsets, flags, 1, thread_position_in_grid.z);
const uint channels = dt_shape[2];
const mk::Seat seat =
    mk::seat_of<Lanes>(thread_position_in_grid.y, thread_index_in_simdgroup, channels);
if (!seat.is_real) return;
const uint channel = seat.row;
const int part = seat.part;
const size_t state_at = (size_t(place.sequence) * channels + channel) * N;
const mk::Track values = mk::by_head(place, channels);
const mk::Track where = mk::projection_of(place, groups, channel, channels, N);
const Share rates = mk::load_share<N, Lanes>(A + channel * N, part);

Share h = {};
if (Reverse || mk::has(place, mk::kHasState)) h = mk::load_share<N, Lanes>(state + state_at, part);

for (int count = 0; count < place.tokens; ++count) {
  const int t = Reverse ? place.tokens - 1 - count : count;
  if (mk::enters_segment<mk::kSegment, Reverse>(place, t, 1)) {
    device float* to = kept + mk::kept_at(place, t, channels, N);
    MK_UNROLL
    for (int i = 0; i < Share::kCount; ++i) {
      const int n = mk::place_in_row<N, Lanes>(part, i);
      if (N % Lanes == 0 || n < N) to[n * channels + channel] = h.at[i];
    }
  }
  const size_t at = mk::offset_of(values, t);
  const float step = (dt + at)[channel], given = (signal + at)[channel];
  const Share weights = mk::load_share<N, Lanes>(projection + mk::offset_of(where, t), part);
  MK_UNROLL
  for (int i = 0; i < Share::kCount; ++i) {
    const float decay = metal::precise::exp(step * rates.at[i]), added = given * weights.at[i];
    h.at[i] = Reverse ? decay * (h.at[i] + added) : decay * h.at[i] + added;
  }
}
mk::store_share(h, last + state_at, part);
