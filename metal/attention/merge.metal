// Adds the splits of each row in order, so that results repeat exactly.
//
// Grid: x lane, y row. Lanes take the channels in turn.
#include "pages.h"

// ---- Kernel body. MLX writes the signature. ----
const size_t splits = parts_shape[0], rows = parts_shape[1], Dv = parts_shape[2];
const size_t row = thread_position_in_grid.y;

float top = mk::kLowest, total = 0.0f;
for (size_t s = 0; s < splits; ++s) top = metal::max(top, stats[2 * (s * rows + row)]);
for (size_t s = 0; s < splits; ++s) {
  const size_t at = 2 * (s * rows + row);
  total += metal::precise::exp(stats[at] - top) * stats[at + 1];
}
for (size_t channel = thread_index_in_simdgroup; channel < Dv; channel += 32) {
  float sum = 0.0f;
  for (size_t s = 0; s < splits; ++s) {
    const size_t at = s * rows + row;
    sum += metal::precise::exp(stats[2 * at] - top) * parts[at * Dv + channel];
  }
  y[row * Dv + channel] = static_cast<Element>(total == 0.0f ? 0.0f : sum / total);
}
if (thread_index_in_simdgroup == 0) lse[row] = top + metal::precise::log(total);
