// Joins the splits of each row: y = sum(w * parts) / sum(w * totals), where w = exp(top of a split
// - greatest top). The order is fixed, so results repeat exactly.
//
// Grid: x lane, y run of 16 channels, z row. Four lanes side by side take one split's run, so a
// simdgroup takes eight splits at a time, and 128 in 16 steps.
#include "../basics.h"
#include "log_sum_exp.h"

// ---- Kernel body. MLX writes the signature. ----
const int lane = thread_index_in_simdgroup, first = 16 * thread_position_in_grid.y + lane % 4 * 4;
const size_t row = thread_position_in_grid.z;
const auto row_stats = stats + row * splits * 2;  // each split's top and total
const auto row_parts = parts + row * splits * Dv;

// A lane past the last split or the last channel reads the last one again.
float top = -INFINITY;
MK_UNROLL
for (int i = 0; i < 128; i += 32)
  top = metal::max(top, row_stats[2 * metal::min(i + lane, splits - 1)]);
top = simd_max(top);

float sums[4] = {}, total = 0.0f;
for (int done = 0; done < splits; done += 8) {
  const int split = metal::min(done + lane / 4, splits - 1);
  const float weight =
      metal::precise::exp(row_stats[2 * split] - top) * float(done + lane / 4 < splits);
  total += weight * row_stats[2 * split + 1];
  MK_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int channel = Dv % 16 == 0 ? first + i : metal::min(first + i, Dv - 1);
    sums[i] += weight * (row_parts + split * Dv)[channel];
  }
}

MK_UNROLL
for (ushort distance = 4; distance < 32; distance *= 2) {
  total += simd_shuffle_xor(total, distance);
  MK_UNROLL
  for (int i = 0; i < 4; ++i) sums[i] += simd_shuffle_xor(sums[i], distance);
}
if (lane >= 4) return;
const bool sees_any = top > -INFINITY;
MK_UNROLL
for (int i = 0; i < 4; ++i) {
  const float mean = sums[i] / total;
  if (Dv % 16 == 0 || first + i < Dv)
    y[row * Dv + first + i] = static_cast<Element>(sees_any ? mean : 0.0f);
}
if (first == 0) lse[row] = mk::log_sum_exp(top, total);
