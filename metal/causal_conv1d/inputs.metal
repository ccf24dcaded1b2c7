// The second backward launch. It walks back through a span with the gradient of the state, and
// writes dx. A sequence's first span also writes what is left. See common.h for the grid.
#include "common.h"

// ---- Kernel body. MLX writes the signature. ----
const size_t C = g_shape[2];
const uint c = thread_position_in_grid.y * 32 + thread_index_in_simdgroup;
const mk::Slot slot =
    mk::slot_of<mk::kSpan>(g_shape[1], offsets, flags, sequences, 1, thread_position_in_grid.z);
const mk::Place place = slot.place;
if (c >= C || slot.first >= metal::max(place.tokens, 1)) return;
const int end = metal::min(slot.first + mk::kSpan, place.tokens);
const size_t state_at = size_t(place.sequence) * (K - 1) * C + c;

float taps[K], pending[K - 1];
MK_UNROLL
for (int k = 0; k < K; ++k) taps[k] = static_cast<float>(weight[size_t(c) * K + k]);
MK_UNROLL
for (int k = 0; k < K - 1; ++k) pending[k] = static_cast<float>(d_last[state_at + k * C]);

const int ahead = mk::needs_window(slot, mask, slot.first == 0) ? K - 1 : 0;
for (int t = mk::warm_up_from<true>(place, mask, end - 1, ahead); t >= slot.first; --t) {
  const size_t at = (place.token + t) * C + c;
  float gradient = 0.0f;
  if (mk::is_live(place, mask, t)) {
    gradient = pending[K - 2] + taps[K - 1] * g[at];
    MK_UNROLL
    for (int k = K - 2; k > 0; --k) pending[k] = pending[k - 1] + taps[k] * g[at];
    pending[0] = taps[0] * g[at];
  }
  if (t < end) dx[at] = static_cast<Element>(gradient);
}

if (slot.first > 0) return;
MK_UNROLL
for (int k = 0; k < K - 1; ++k) d_first[state_at + k * C] = static_cast<Element>(pending[k]);
