// The rows that a task of attention's forward pass owns, and the way from its sums to the results.
//
// A row is a query token and one of a key head's query heads. Its share of one split of the keys is
// Dv weighted sums, padded to whole panels, and then the greatest score and the sum of the weights.
#pragma once

#include <cfloat>
#include <cmath>

#include "attention/scores.h"

namespace mk {

// Stands for the greatest of no scores, where -inf would make NaN.
constexpr float kLowest = -FLT_MAX;

// Neighbouring rows of one batch row and key head.
struct Rowset {
  static constexpr int64_t kMostRows = 256;

  // Moves to a set of up to `size` rows. A head's last rows come first, since a causal mask gives
  // them the most work.
  void locate(const Attention& a, int64_t index, int64_t size) {
    const int64_t G = a.H / a.Hk, sets = ceil_div(a.Tq * G, size);
    const int64_t first = (sets - 1 - index % sets) * size;
    count = std::min(size, a.Tq * G - first);
    h = index / sets % a.Hk;
    b = index / sets / a.Hk;
    hull = {0, 0};
    for (int64_t r = 0; r < count; ++r) {
      tokens[r] = (first + r) / G;
      heads[r] = h * G + (first + r) % G;
      ranges[r] = r > 0 && tokens[r] == tokens[r - 1] ? ranges[r - 1] : range_of(a, b, tokens[r]);
      hull = hull.with(ranges[r]);
    }
  }

  // What is added to a row's scores before a softcap.
  float shift(const Attention& a, int64_t r) const {
    return a.shifts.data ? *reinterpret_cast<const float*>(a.shifts.row(b, tokens[r], heads[r]))
                         : 0;
  }

  int64_t b, h, count;
  Range hull, ranges[kMostRows];
  int32_t tokens[kMostRows], heads[kMostRows];
};

struct Share {
  static int64_t size(const Attention& a) { return round_up(a.Dv, kPanel) + 16; }

  Share(const Attention& a, float* at)
      : sums(at), top(at[round_up(a.Dv, kPanel)]), total((&top)[1]) {}

  float *const sums, &top, &total;
};

// Adds a row's shares, which lie `step` apart, in order into the first.
inline void merge(const Attention& a, float* first, int64_t step) {
  const Share merged(a, first);
  float top = kLowest, total = 0;
  for (int64_t s = 0; s < a.splits; ++s) top = std::max(top, Share(a, first + s * step).top);
  for (int64_t s = 0; s < a.splits; ++s) {
    const Share share(a, first + s * step);
    const Vec factor = exp(splat(share.top - top));
    for (int64_t d = 0; d < a.Dv; d += kLanes) {
      store(first + d, (s ? load(first + d) : Vec{}) + factor * load(share.sums + d));
    }
    total += factor[0] * share.total;
  }
  merged.top = top;
  merged.total = total;
}

inline void write_row(const Attention& a, const Rowset& rows, int64_t r, Share share) {
  // A row that sees keys, all with a score of -inf, has no softmax.
  const float total = share.total == 0 && !rows.ranges[r].empty() ? NAN : share.total;
  for (int64_t d = 0; d < a.Dv; d += kLanes) {
    store(share.sums + d, total == 0 ? Vec{} : load(share.sums + d) / total);
  }
  a.y.write(rows.b, rows.tokens[r], rows.heads[r], a.Dv, share.sums);
  *reinterpret_cast<float*>(a.lse.row(rows.b, rows.tokens[r], rows.heads[r])) =
      share.top + std::log(total);
}

}  // namespace mk
