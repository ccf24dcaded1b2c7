// The selective scan or, with PerHead, SSD, token by token: h = exp(dt A) h + dt x B; y = C . h.
//
// Grid: x lane, y simdgroup, z sequence. `Lanes` lanes share a channel, and a lane keeps at most 32
// of its states in registers. Tokens go in fours. Lane j of a channel prepares the j-th token's
// time step, and finishes and stores its output, so no activation is computed twice.
#include "common.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Owned = (N + Lanes - 1) / Lanes;
constexpr bool Even = N % Lanes == 0;
const mk::Place place = mk::place_of(x_shape[1], offsets, flags, 1, thread_position_in_grid.z);
const uint heads = x_shape[2], channels = heads * head_size;
const int part = thread_index_in_simdgroup % Lanes;
// Lanes past the last channel stay for the shuffles. They repeat it, and store nothing.
const uint wanted = thread_position_in_grid.y * (32 / Lanes) + thread_index_in_simdgroup / Lanes;
const bool real = wanted < channels;
const uint channel = real ? wanted : channels - 1, head = channel / head_size;
const size_t state_at = (size_t(place.sequence) * channels + channel) * N;
const mk::Projection writing = mk::projection_of(place, B_groups, head, heads, N);
const mk::Projection reading = mk::projection_of(place, C_groups, head, heads, N);
const float bias = mk::read_if(mk::has(place, mk::kHasBias), dt_bias, head);
const float skip = mk::skip_of(place, D, head, channel);

float S[Owned], rates[Owned];
MK_UNROLL
for (int i = 0; i < Owned; ++i) {
  const int n = i * Lanes + part;
  S[i] = mk::read_if((Even || n < N) && mk::has(place, mk::kHasState), state, state_at + n);
  rates[i] = PerHead ? static_cast<float>(A[head]) : mk::read_if(n < N, A, size_t(head) * N + n);
}

for (int first = 0; first < place.tokens; first += 4) {
  const uint live = mk::live_bits<4>(place, mask, first);
  const bool own = mk::has_bit(live, part);
  const size_t token = place.token + first + part, at = token * channels + channel;
  const float value = mk::read_if(own, x, at);
  const float step =
      mk::time_step(place, mk::read_if(own, dt, token * heads + head) + bias, dt_min, dt_max);
  // In SSD a token has one decay, so that is what its lane hands on.
  const float handed = PerHead ? metal::precise::exp(step * rates[0]) : step;
  float outputs[4] = {};

  MK_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (!mk::has_bit(live, j)) continue;
    const ushort owner = ushort(thread_index_in_simdgroup - part + j);
    const float given = simd_shuffle(handed, owner), drive = simd_shuffle(step * value, owner);
    MK_UNROLL
    for (int i = 0; i < Owned; ++i) {
      const int n = i * Lanes + part;
      if (!Even && n >= N) continue;
      const float decay = PerHead ? given : metal::precise::exp(given * rates[i]);
      S[i] = decay * S[i] + drive * mk::value_of(B, writing, first + j, n);
      outputs[j] += S[i] * mk::value_of(C, reading, first + j, n);
    }
  }

  const float output = mk::transposed_sum<Lanes>(outputs, part) + skip * value;
  if (real && part < 4 && first + part < place.tokens) {
    y[at] = static_cast<Element>(own ? mk::gated(place, output, z, at) : 0.0f);
  }
}

MK_UNROLL
for (int i = 0; i < Owned; ++i) {
  const int n = i * Lanes + part;
  if (real && (Even || n < N)) new_state[state_at + n] = S[i];
}
