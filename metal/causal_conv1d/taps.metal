// The first backward launch. It writes g, the gradient before the activation, and the span's share
// of the taps' and the bias's gradients, as [span][K + 1][C]. See common.h for the grid.
#include "common.h"

namespace mk {

// The gradient of y before its activation, from the gradient after it.
template <int Width>
MK_INLINE Run<Width> before_activation(Place place, Run<Width> gradient, Run<Width> y) {
  if (!has(place, kSilu)) return gradient;
  MK_UNROLL
  for (int i = 0; i < Width; ++i) gradient.at[i] *= silu_slope(y.at[i]);
  return gradient;
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
typedef mk::Run<Width> Run;
const int C = x_shape[2], c = (thread_position_in_grid.y * 32 + thread_index_in_simdgroup) * Width;
const uint span = thread_position_in_grid.z;
const mk::Slot slot = mk::slot_of<mk::kSpan>(x_shape[1], offsets, flags, sequences, 1, span);
const mk::Place place = slot.place;
if (c >= C) return;
const mk::Track track = mk::by_head(place, C);

Run totals[K + 1] = {};
auto window = mk::first_window<K, Width>(place, weight, bias, state, C, c);
if (mk::needs_window(slot, mask, false)) mk::warm_up(window, slot, mask, x + c, track);

// Tokens go in fours, so that their loads are under way at once.
const int end = metal::min(slot.first + mk::kSpan, place.tokens);
for (int first = slot.first; first < end; first += 4) {
  const mk::Chunk chunk = mk::chunk_at<4>(place, mask, first);
  const size_t at = mk::offset_of(track, first) + c;
  Run inputs[4], d_outputs[4];
  mk::load_four(inputs, x + at, C, chunk);
  mk::load_four(d_outputs, dy + at, C, chunk);
  MK_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (!mk::has_bit(chunk.live, j)) continue;
    const Run signal = mk::before_activation(place, d_outputs[j], mk::convolve(window, inputs[j]));
    mk::store_run(signal, g + at + j * C);
    MK_UNROLL
    for (int k = 0; k < K - 1; ++k)
      totals[k] = mk::multiply_add(signal, window.inputs[k], totals[k]);
    totals[K - 1] = mk::multiply_add(signal, inputs[j], totals[K - 1]);
    MK_UNROLL
    for (int i = 0; i < Width; ++i) totals[K].at[i] += signal.at[i];
    mk::shift(window, inputs[j]);
  }
}

device float* to = d_taps + size_t(span) * ((K + 1) * C) + c;
MK_UNROLL
for (int k = 0; k <= K; ++k) mk::store_run(totals[k], to + k * C);
