// The first backward launch. It writes g, the gradient before the activation, and the span's share
// of the taps' and the bias's gradients, as [span][K + 1][C]. See common.h for the grid.
#include "common.h"

// ---- Kernel body. MLX writes the signature. ----
const size_t C = x_shape[2], span = thread_position_in_grid.z;
const uint c = thread_position_in_grid.y * 32 + thread_index_in_simdgroup;
const mk::Slot slot = mk::slot_of<mk::kSpan>(x_shape[1], offsets, flags, sequences, 1, uint(span));
const mk::Place place = slot.place;
if (c >= C) return;

float totals[K + 1] = {};
mk::Window<K> window = mk::first_window<K>(place, weight, bias, state, C, c);
if (mk::needs_window(slot, mask, false)) mk::warm_up(window, slot, mask, x, C, c);
for (int t = slot.first; t < metal::min(slot.first + mk::kSpan, place.tokens); ++t) {
  if (!mk::is_live(place, mask, t)) continue;
  const size_t at = (place.token + t) * C + c;
  const float input = static_cast<float>(x[at]);
  const float slope =
      mk::has(place, mk::kSilu) ? mk::silu_slope(mk::convolve(window, input)) : 1.0f;
  const float signal = static_cast<float>(dy[at]) * slope;
  g[at] = signal;
  MK_UNROLL
  for (int k = 0; k < K - 1; ++k) totals[k] += signal * window.inputs[k];
  totals[K - 1] += signal * input;
  totals[K] += signal;
  mk::shift(window, input);
}

MK_UNROLL
for (int k = 0; k <= K; ++k) d_taps[(span * (K + 1) + k) * C + c] = totals[k];
