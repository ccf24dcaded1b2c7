// Decides which tokens may have their activations rounded to 16-bit integers.
//
// The rounding errs by a share of each group's largest activation. A weight may all but ignore an
// outlier, so that error is held against the token's typical activation: the geometric mean.
#pragma once

#include <cmath>

#include "linear/operands.h"

namespace mk {

// Whether the rounding would cost more than nine tenths of what rounding the result does.
inline bool has_outliers(const Table& x, int64_t K, int64_t group, Dtype result) {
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
  if (count == 0) return false;
  const double typical = float_of(uint32_t(sum(logarithms) / count));
  const double most = (result == Dtype::kBfloat16 ? 320 : 40) * typical;
  // Far from 1, a group's scale would leave the range of float32. NaN fails these tests too.
  return !(squares * group <= most * most * count && 1e-20 < typical && typical < 1e20);
}

}  // namespace mk
