// The causal convolution. A sequence's last span also writes its state. See common.h for the grid.
#include "common.h"

namespace mk {

template <int Width>
MK_INLINE Run<Width> activated(Place place, Run<Width> y) {
  if (!has(place, kSilu)) return y;
  MK_UNROLL
  for (int i = 0; i < Width; ++i) y.at[i] = silu(y.at[i]);
  return y;
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
typedef mk::Run<Width> Run;
const int C = x_shape[2], c = (thread_position_in_grid.y * 32 + thread_index_in_simdgroup) * Width;
const mk::Slot slot =
    mk::slot_of<mk::kSpan>(x_shape[1], offsets, flags, sequences, 1, thread_position_in_grid.z);
const mk::Place place = slot.place;
if (c >= C || slot.first >= metal::max(place.tokens, 1)) return;
const int end = metal::min(slot.first + mk::kSpan, place.tokens);
const mk::Track track = mk::by_head(place, C);

auto window = mk::first_window<K, Width>(place, weight, bias, state, C, c);
if (mk::needs_window(slot, mask, end == place.tokens))
  mk::warm_up(window, slot, mask, x + c, track);

// Tokens go in fours, so that four loads are under way at once.
for (int first = slot.first; first < end; first += 4) {
  const mk::Chunk chunk = mk::chunk_at<4>(place, mask, first);
  const size_t at = mk::offset_of(track, first) + c;
  Run inputs[4];
  mk::load_four(inputs, x + at, C, chunk);
  MK_UNROLL
  for (int j = 0; j < 4; ++j) {
    Run output = {};
    if (mk::has_bit(chunk.live, j)) {
      output = mk::activated(place, mk::convolve(window, inputs[j]));
      mk::shift(window, inputs[j]);
    }
    if (j < chunk.count) mk::store_run(output, y + at + j * C);
  }
}

if (end < place.tokens) return;
MK_UNROLL
for (int k = 0; k < K - 1; ++k) {
  mk::store_run(window.inputs[k], new_state + mk::state_of<K>(place, C, c) + k * C);
}
