// Decides how much care each token needs.
//
// Both faster ways err by a share of each group's largest activation. A weight may all but ignore
// an outlier, so that error is held against the token's typical activation: the geometric mean.
#pragma once

#include <cmath>

#include "linear/operands.h"

namespace mk {

// A way is taken if it costs under nine tenths of what rounding a 16-bit result does, or under 1e-5
// of a float32 one.
inline Care care_for(const Table& x, int64_t K, int64_t group, Dtype result) {
  constexpr int64_t kPiece = 1024;
  alignas(64) float values[kPiece];
  Vec logarithms{};  // the bits of a float are close to its logarithm
  Ints nonzero{};
  double squares = 0;
  for (int64_t done = 0; done < K; done += kPiece) {
    const int64_t count = std::min(kPiece, K - done);
    x.read(0, done, count, count, values);
    for (int64_t first = 0; first < count; first += group) {
      for (int64_t i = first; i < first + group; i += kLanes) {
        const Ints size = Ints(load(values + i)) & INT32_MAX;
        logarithms += __builtin_convertvector(size, Vec);
        nonzero -= size != 0;
      }
      const double largest = largest_size(values + first, group);
      squares += largest * largest;
    }
  }
  const float count = sum(__builtin_convertvector(nonzero, Vec));
  const Care fastest = result == Dtype::kFloat32 ? Care::kFloats : Care::kIntegers;
  if (count == 0) return fastest;
  const double typical = float_of(uint32_t(sum(logarithms) / count));
  const double excess = std::sqrt(squares * group / count) / typical;
  const double coarseness = result == Dtype::kBfloat16 ? 8 : 1;
  if (excess > (result == Dtype::kFloat32 ? 180 : 4000 * coarseness)) return Care::kDequantized;
  // Far from 1, a group's scale would leave the range of float32. NaN fails these tests too.
  return excess <= 40 * coarseness && 1e-20 < typical && typical < 1e20 ? fastest : Care::kFloats;
}

}  // namespace mk
