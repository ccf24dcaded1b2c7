// LFM2's layer for a few tokens: y = after * convolution(before * values).
//
// Grid: x and y a run of four channels, z row. A thread takes its channels through all tokens.
#include "window.h"

// ---- Kernel body. MLX writes the signature. ----
const uint c = 4 * (thread_position_in_grid.y * 32 + thread_index_in_simdgroup);
if (c >= D) return;
const mk::Row row = {thread_position_in_grid.z, T, flags};
const mk::Stream stream = {mk::in_one_block(3 * D, 0), 0, D};
mk::Filter<K, 4> filter = mk::first_filter<K, 4, Biased>(row, stream, c, weight, bias, window);

for (int t = 0; t < T; ++t) {
  const auto from = projected + mk::token_at(row, t, 3 * D) + c;
  const bool live = mk::is_unmasked(row, mask, t);
  float before[4], after[4], values[4], outputs[4];
  mk::load_floats<4>(before, from);
  mk::load_floats<4>(after, from + D);
  mk::load_floats<4>(values, from + 2 * D);
  // They are rounded as the window stores them, so it makes no difference where a call ends.
  MK_UNROLL
  for (int i = 0; i < 4; ++i) {
    values[i] = static_cast<float>(static_cast<Element>(before[i] * values[i]));
  }
  mk::advance<false>(filter, &values[0], live, outputs);
  MK_UNROLL
  for (int i = 0; i < 4; ++i) outputs[i] *= live ? after[i] : 0.0f;
  mk::store_floats<4>(outputs, y + mk::token_at(row, t, D) + c);
}
mk::store_window(filter, stream, new_window + mk::window_at<K>(row.index, stream, c));
