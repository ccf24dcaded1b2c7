// The second backward launch. It walks back through a span with the gradient of the state, and
// writes dx. A sequence's first span also writes what is left. See common.h for the grid.
#include "common.h"

// ---- Kernel body. MLX writes the signature. ----
typedef mk::Run<Width> Run;
const int C = g_shape[2], c = (thread_position_in_grid.y * 32 + thread_index_in_simdgroup) * Width;
const mk::Slot slot =
    mk::slot_of<mk::kSpan>(g_shape[1], offsets, flags, sequences, 1, thread_position_in_grid.z);
const mk::Place place = slot.place;
if (c >= C || slot.first >= metal::max(place.tokens, 1)) return;
const int end = metal::min(slot.first + mk::kSpan, place.tokens);
const size_t state_at = mk::state_of<K>(place, C, c);
const mk::Track track = mk::by_head(place, C);

Run taps[K], pending[K - 1];
mk::load_taps<K>(taps, weight, c);
MK_UNROLL
for (int k = 0; k < K - 1; ++k) pending[k] = mk::load_run<Width>(d_last + state_at + k * C);

const int ahead = mk::needs_window(slot, mask, slot.first == 0) ? K - 1 : 0;
for (int t = mk::warm_up_from<true>(place, mask, end - 1, ahead); t >= slot.first; --t) {
  const size_t at = mk::offset_of(track, t) + c;
  Run gradient = {};
  if (mk::is_live(place, mask, t)) {
    const Run signal = mk::load_run<Width>(g + at);
    gradient = mk::multiply_add(taps[K - 1], signal, pending[K - 2]);
    MK_UNROLL
    for (int k = K - 2; k > 0; --k) pending[k] = mk::multiply_add(taps[k], signal, pending[k - 1]);
    pending[0] = mk::multiply_add(taps[0], signal, Run{});
  }
  if (t < end) mk::store_run(gradient, dx + at);
}

if (slot.first > 0) return;
MK_UNROLL
for (int k = 0; k < K - 1; ++k) mk::store_run(pending[k], d_first + state_at + k * C);
