// A token's activations, in the form in which they multiply a quantized weight.
//
// Each group is rounded to integers, with a scale that fits its largest. That errs by a share of
// the largest, which a weight may all but ignore. So outliers are first taken out of their groups.
// They keep all their bits, and multiply the dequantized weight.
#pragma once

#include <vector>

#include "linear/codes.h"

namespace mk {

struct Token {
  // The sum is that of the rounded values, so that it cancels what the codes' mean adds.
  struct Group {
    float scale, sum;
  };
  struct Outlier {
    uint32_t column;
    float value;
  };

  std::vector<uint32_t> words;  // in the order of `Unpacking`
  std::vector<Group> groups;
  std::vector<Outlier> outliers;  // by column, and then one whose column is past the end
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

// Moves the activations of over `most` typical sizes to the token's outliers.
[[gnu::noinline]] inline void take_outliers(float* x, int64_t count, float most, Token& token) {
  // Far from 1, a scale would leave the range of float32, so then every value is an outlier.
  const float typical = typical_size(x, count);
  const int32_t limit = bits_of(1e-20f < typical && typical < 1e20f ? most * typical : 0);
  token.outliers.clear();
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec values = load(x + i);
    const Ints is_outlier = sizes_of(values) > limit;  // as is a NaN
    for (uint32_t lanes = true_lanes(is_outlier); lanes != 0; lanes &= lanes - 1) {
      const uint32_t column = i + __builtin_ctz(lanes);
      token.outliers.push_back({column, x[column]});
    }
    store(x + i, Ints(values) & ~is_outlier);
  }
  token.outliers.push_back({UINT32_MAX, 0});
}

inline float largest_size(const float* x, int64_t count) {
  Ints sizes = Ints{} + int32_t(bits_of(1e-30f));  // a group of zeros needs a scale too
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints next = sizes_of(load(x + i));
    sizes = next > sizes ? next : sizes;
  }
  int32_t largest = 0;
  for (int i = 0; i < kLanes; ++i) largest = std::max(largest, sizes[i]);
  return float_of(largest);
}

// Multiplies by 1 / scale, and leaves the nearest integer in the low bits of each float.
template <bool IsRounded>
MK_INLINE inline float round_and_sum(float* x, int64_t count, float scale) {
  constexpr float kRounder = IsRounded ? 0x1.8p23f : 0.0f;
  Vec total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec rounded = load(x + i) * (1 / scale) + kRounder;
    store(x + i, rounded);
    total += rounded - kRounder;
  }
  return scale * sum(total);
}

template <typename Math>
MK_INLINE inline void write_run(const float* run, uint32_t* words) {
  typename Math::Number given[kRun], ordered[kRun];
  for (int i = 0; i < kRun; ++i) given[i] = bits_of(run[i]);
  _Pragma("GCC unroll 32")
  for (int i = 0; i < kRun; ++i) {
    ordered[i] = given[Unpacking<Math>::code_at(i / Math::kInWord, i % Math::kInWord)];
  }
  std::memcpy(words, ordered, sizeof ordered);
}

// It overwrites `x`.
template <typename Math>
void encode(float* x, int64_t count, int64_t group, Token& token) {
  // With 16 bits, this limit lets rounding err less than a float16 result does.
  take_outliers(x, count, Math::kLargest == 127 ? 5 : 20, token);
  constexpr bool kIsRounded = Math::kLargest > 0;
  token.groups.resize(count / group);
  for (size_t g = 0; g < token.groups.size(); ++g) {
    token.groups[g].scale = kIsRounded ? largest_size(x + g * group, group) / Math::kLargest : 1;
  }
  for (size_t g = 0; g < token.groups.size(); ++g) {
    token.groups[g].sum = round_and_sum<kIsRounded>(x + g * group, group, token.groups[g].scale);
  }
  token.words.resize(count / Math::kInWord);
  for (int64_t i = 0; i < count; i += kRun) write_run<Math>(x + i, &token.words[i / Math::kInWord]);
}

}  // namespace mk
