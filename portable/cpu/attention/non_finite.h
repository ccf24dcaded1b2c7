// Keeps a NaN or an infinity away from the rows that do not see it.
//
// A hidden key has a weight of zero, but zero times NaN is NaN. So a task whose sums are not all
// finite runs once more. It then takes such entries out of the operand of each product, and adds
// them only where they are seen. All other sums come out as they would have, to the bit.
#pragma once

#include <cmath>
#include <vector>

#include "attention/rowset.h"

namespace mk {

// It reads whole panels.
inline bool all_finite(Matrix matrix, int64_t rows, int64_t columns) {
  Vec zeros[kVecs] = {};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; i += kPanel) {
      MK_UNROLL
      for (int j = 0; j < kVecs; ++j) zeros[j] += load(matrix[row] + i + j * kLanes) * 0.0f;
    }
  }
  for (int j = 1; j < kVecs; ++j) zeros[0] += zeros[j];
  return sum(zeros[0]) == 0.0f;
}

struct MatrixEntry {
  int64_t row, column;
  float value;
};

// Gives the entries that are not finite, and leaves zeros in their places.
inline std::vector<MatrixEntry> take_non_finite(const Rows& matrix, int64_t rows, int64_t columns) {
  std::vector<MatrixEntry> taken;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      if (std::isfinite(matrix[row][column])) continue;
      taken.push_back({row, column, matrix[row][column]});
      matrix[row][column] = 0.0f;
    }
  }
  return taken;
}

// Adds what was taken out of the values from key `first` on. No weight would make it finite.
template <typename SumAt>
void add_where_seen(const Attention& a, const Rowset& rows, int64_t first,
                    const std::vector<MatrixEntry>& taken, SumAt sum_at) {
  for (const auto [key, d, value] : taken) {
    for (int64_t r = 0; r < rows.count; ++r) {
      if (is_seen(a, rows.b, rows.tokens[r], rows.ranges[r], first + key)) sum_at(r, d) += value;
    }
  }
}

}  // namespace mk
