// The causal convolution. A sequence's last span also writes its state. See common.h for the grid.
#include "common.h"

// ---- Kernel body. MLX writes the signature. ----
const size_t C = x_shape[2];
const uint c = thread_position_in_grid.y * 32 + thread_index_in_simdgroup;
const mk::Slot slot =
    mk::slot_of<mk::kSpan>(x_shape[1], offsets, flags, sequences, 1, thread_position_in_grid.z);
const mk::Place place = slot.place;
if (c >= C || slot.first >= metal::max(place.tokens, 1)) return;
const int end = metal::min(slot.first + mk::kSpan, place.tokens);

mk::Window<K> window = mk::first_window<K>(place, weight, bias, state, C, c);
if (mk::needs_window(slot, mask, end == place.tokens)) mk::warm_up(window, slot, mask, x, C, c);
for (int t = slot.first; t < end; ++t) {
  const size_t at = (place.token + t) * C + c;
  float output = 0.0f;
  if (mk::is_live(place, mask, t)) {
    const float input = static_cast<float>(x[at]);
    output = mk::convolve(window, input);
    output = mk::has(place, mk::kSilu) ? mk::silu(output) : output;
    mk::shift(window, input);
  }
  y[at] = static_cast<Element>(output);
}

if (end < place.tokens) return;
MK_UNROLL
for (int k = 0; k < K - 1; ++k) {
  new_state[(size_t(place.sequence) * (K - 1) + k) * C + c] =
      static_cast<Element>(window.inputs[k]);
}
