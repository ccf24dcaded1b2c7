// The selective scan or, with PerHead, SSD, token by token: h = exp(dt A) h + dt x B; y = C . h.
//
// Grid: x lane, y simdgroup, z sequence. `Lanes` lanes share a channel, and a lane keeps at most 8
// of its states in registers. Tokens go in fours. Lane j of a channel prepares the j-th token's
// time step, and finishes and stores its output, so no activation is computed twice.
#include "../shares.h"
#include "common.h"

// ---- Kernel body. MLX writes the signature. ----
typedef mk::Share<N, Lanes> Share;
const uint lane = thread_index_in_simdgroup, row = thread_position_in_grid.z;
const uint heads = x_shape[2], channels = heads * head_size;
const size_t state_size = size_t(channels) * N;
const mk::Seat seat = mk::seat_of<Lanes>(thread_position_in_grid.y, lane, channels);
const uint channel = seat.row, head = PerHead ? channel / head_size : channel;
const int part = seat.part, own = part % 4;
const float bias = mk::read_if((flags & mk::kHasBias) != 0, dt_bias, head);
const float skip = mk::skip_of(flags, D, head, channel);

// A is one rate for each head in SSD, and else one for each state.
const float head_rate = PerHead ? static_cast<float>(A[head]) : 0.0f;
Share S = {}, rates = {};
if (!PerHead) rates = mk::load_share<N, Lanes>(A + channel * N, part);
if ((flags & mk::kHasState) != 0) {
  S = mk::load_share<N, Lanes>(state + row * state_size + channel * N, part);
}

for (int piece = 0; piece < pieces; ++piece) {
  const mk::Place place = mk::place_at(x_shape[1], offsets, flags, 1, row * pieces + piece, 0);
  const mk::Track writing = mk::projection_of(place, B_groups, head, heads, N);
  const mk::Track reading = mk::projection_of(place, C_groups, head, heads, N);
  const mk::Track values = mk::by_head(place, channels), steps = mk::by_head(place, heads);
  for (int first = 0; first < place.tokens; first += 4) {
    const mk::Chunk chunk = mk::chunk_at<4>(place, mask, first);
    const uint token = metal::min(own, chunk.count - 1);
    const size_t at = mk::offset_of(values, first) + (token * channels + channel);
    const size_t step_at = mk::offset_of(steps, first) + (token * heads + head);
    const float value = static_cast<float>(x[at]);
    const float step = mk::time_step(place, static_cast<float>(dt[step_at]) + bias, dt_min, dt_max);
    // In SSD a token has one decay, so that is what its lane hands on.
    const float handed = PerHead ? metal::precise::exp(step * head_rate) : step;
    float outputs[4] = {};

    MK_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (!mk::has_bit(chunk.live, j)) continue;
      const Share input = mk::load_share<N, Lanes>(B + mk::offset_of(writing, first + j), part);
      const Share readout = mk::load_share<N, Lanes>(C + mk::offset_of(reading, first + j), part);
      const ushort owner = ushort(lane - own + j);
      const float given = simd_shuffle(handed, owner), drive = simd_shuffle(step * value, owner);
      MK_UNROLL
      for (int i = 0; i < Share::kCount; ++i) {
        const float decay = PerHead ? given : metal::precise::exp(given * rates.at[i]);
        S.at[i] = decay * S.at[i] + drive * input.at[i];
      }
      outputs[j] = mk::partial_dot(S, readout);
    }

    const mk::Run<1> output = {{mk::transposed_sum<Lanes>(outputs, part) + skip * value}};
    const float finished = mk::gated(place, output, z, at).at[0];
    if (seat.is_real && part < chunk.count) {
      y[at] = static_cast<Element>(mk::has_bit(chunk.live, own) ? finished : 0.0f);
    }
  }

  device float* to = mk::state_after(place, pieces, new_state, stopped, state_size);
  if (seat.is_real) mk::store_share(S, to + channel * N, part);
}
