// What attention's forward and backward kernels need to mask and cap a score.
#pragma once

#include "attention/pages.h"
#include "functions.h"

namespace mk {

struct Range {
  int32_t first, stop;

  bool empty() const { return first >= stop; }
  Range with(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(first, other.first), std::max(stop, other.stop)};
  }
  // One of `parts` pieces, which start at multiples of `unit` keys from the first.
  Range part(int64_t index, int64_t parts, int64_t unit) const {
    const int64_t units = ceil_div(stop - first, unit);
    const auto edge = [&](int64_t i) {
      return int32_t(std::min<int64_t>(first + units * i / parts * unit, stop));
    };
    return {edge(index), edge(index + 1)};
  }
};

// The keys that one query token sees. With `seen`, some in between may be hidden.
inline Range range_of(const Attention& a, int64_t b, int64_t token) {
  const auto bound = [&](int i) {
    return *reinterpret_cast<const int32_t*>(a.ranges.row(b, token, i));
  };
  Range range{bound(0), bound(1)};
  if (a.seen.data == nullptr) return range;
  while (!range.empty() && !*a.seen.row(b, token, range.first)) ++range.first;
  while (!range.empty() && !*a.seen.row(b, token, range.stop - 1)) --range.stop;
  return range;
}

// Whether a query token, whose range this is, sees a key.
inline bool is_seen(const Attention& a, int64_t b, int64_t token, Range range, int64_t key) {
  if (key < range.first || key >= range.stop) return false;
  return a.seen.data == nullptr || *a.seen.row(b, token, key);
}

// Overwrites the scores of keys [first, first + count) that `seen` hides from one query token.
inline void hide_unseen(const Attention& a, int64_t b, int64_t token, int64_t first, int64_t count,
                        float* scores, int64_t step, float hidden) {
  if (a.seen.data == nullptr) return;
  const char* flags = a.seen.row(b, token, first);
  for (int64_t i = 0; i < count; ++i) {
    scores[i * step] = flags[i * a.seen.strides[2]] ? scores[i * step] : hidden;
  }
}

// Adds the additive mask of keys [first, first + count) to the scores of one token and head.
inline void add_bias(const Attention& a, int64_t b, int64_t token, int64_t head, int64_t first,
                     int64_t count, float* scores, int64_t step) {
  constexpr int64_t kRun = 128;
  for (int64_t done = 0; a.bias.data != nullptr && done < count; done += kRun) {
    float added[kRun];
    const int64_t run = std::min(kRun, count - done);
    a.bias.from_column(first + done).read(b, token, head, run, added);
    for (int64_t i = 0; i < run; ++i) scores[(done + i) * step] += added[i];
  }
}

// Near zero the series keeps the relative accuracy that the other form loses.
inline Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec series = splat(21844.0f / 6081075);
  for (const float c :
       {-1382.0f / 155925, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = series * square + c;
  }
  return square < 0.16f ? x * series : 1.0f - 2.0f / (1.0f + exp(2.0f * x));
}

inline Vec capped(Vec score, float cap) { return cap * tanh(score / cap); }

}  // namespace mk
