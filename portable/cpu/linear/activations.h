// A token's activations, in the form in which they multiply a quantized weight.
//
// Each group is rounded to integers, with a scale that fits its largest. That errs by a share of
// the largest, which a weight may all but ignore. So outliers are first taken out of their groups.
// They keep all their bits, and multiply the dequantized weight.
#pragma once

#include <vector>

#include "linear/codes.h"

namespace mk {

struct Outlier {
  uint32_t column;
  float value;
};

MK_INLINE inline Ints sizes_of(Vec x) { return Ints(x) & INT32_MAX; }

// About the standard deviation of the activations that are neither zero nor outliers.
inline float typical_size(const float* x, int64_t count) {
  Vec logarithms{};  // the bits of a float are close to its logarithm
  Ints nonzero{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints sizes = sizes_of(load(x + i));
    logarithms += floats_of(Words(sizes));
    nonzero -= sizes != 0;
  }
  const float share = 1 / std::max(sum(floats_of(Words(nonzero))), 1.0f);
  const float geometric_mean = float_of(uint32_t(sum(logarithms) * share));
  const Ints limit = Ints{} + int32_t(bits_of(16 * geometric_mean));
  Vec total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints sizes = sizes_of(load(x + i));
    total += Vec(sizes < limit ? sizes : limit);
  }
  return 1.25f * sum(total) * share;
}

template <typename Math>
class Activations {
 public:
  using Number = typename Math::Number;
  // The sum is that of the rounded values, so that it cancels what the codes' mean adds.
  struct Group {
    float scale, sum;
  };

  std::vector<Number> numbers;  // in the order of `Unpacking`
  std::vector<Group> groups;
  std::vector<Outlier> outliers;  // by column, and then one whose column is past the end

  // It overwrites `x`.
  void encode(float* x, int64_t count, int64_t group) {
    numbers.resize(count);
    groups.resize(count / group);
    take_outliers(x, count);
    for (int64_t g = 0; g * group < count; ++g) groups[g] = round(x + g * group, group);
    for (int64_t first = 0; first < count; first += kRun) reorder(x + first, &numbers[first]);
  }

 private:
  static constexpr bool kIsRounded = Math::kLargest > 0;
  // In typical sizes. With 16 bits, rounding then errs less than a float16 result does.
  static constexpr float kOutlier = Math::kLargest == 127 ? 5 : 20;

  void take_outliers(float* x, int64_t count) {
    // Far from 1, a scale would leave the range of float32, so then every value is an outlier.
    const float typical = typical_size(x, count);
    const float limit = 1e-20f < typical && typical < 1e20f ? kOutlier * typical : 0;
    outliers.clear();
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec values = load(x + i);
      const Ints is_outlier = sizes_of(values) > int32_t(bits_of(limit));  // as is a NaN
      for (uint32_t lanes = true_lanes(is_outlier); lanes != 0; lanes &= lanes - 1) {
        const uint32_t column = i + __builtin_ctz(lanes);
        outliers.push_back({column, x[column]});
      }
      store(x + i, Ints(values) & ~is_outlier);
    }
    outliers.push_back({UINT32_MAX, 0});
  }

  // Leaves each integer in the low bits of its float.
  MK_INLINE static Group round(float* x, int64_t count) {
    float scale = 1;
    if constexpr (kIsRounded) {
      int32_t largest = bits_of(1e-30f);
      for (int64_t i = 0; i < count; ++i) largest = std::max<int32_t>(largest, bits_of(x[i]) & INT32_MAX);
      scale = float_of(largest) * (1.0f / Math::kLargest);
    }
    constexpr float kRounder = kIsRounded ? 0x1.8p23f : 0.0f;
    Vec total{};
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec rounded = load(x + i) * (1 / scale) + kRounder;
      store(x + i, rounded);
      total += rounded - kRounder;
    }
    return {scale, scale * sum(total)};
  }

  MK_INLINE static void reorder(const float* __restrict run, Number* __restrict to) {
    Number given[kRun];
    for (int i = 0; i < kRun; ++i) given[i] = kIsRounded ? Number(bits_of(run[i])) : Number(run[i]);
    _Pragma("GCC unroll 32")
    for (int i = 0; i < kRun; ++i) {
      to[i] = given[Unpacking<Math>::code_at(i / Math::kInWord, i % Math::kInWord)];
    }
  }
};

}  // namespace mk
