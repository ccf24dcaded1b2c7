// A token's activations, in the form in which they multiply a quantized weight.
//
// Each group is rounded to integers, with a scale that fits its largest. That errs by a share of
// the largest, which a weight may all but ignore. So outliers are first taken out of their groups.
// They keep all their bits, and multiply the dequantized weight.
#pragma once

#include "linear/coded.h"
#include "linear/codes.h"

namespace mk {

MK_INLINE inline Ints sizes_of(Vec x) { return Ints(x) & INT32_MAX; }

// The geometric mean of the sizes that are above zero and up to `most`.
inline float geometric_mean(const float* x, int64_t count, float most) {
  constexpr int kLowBits = 20;  // a float's other bits are close to its logarithm
  Ints logarithms{}, counted{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints sizes = sizes_of(load(x + i));
    const Ints counts = (sizes > 0) & (sizes <= int32_t(bits_of(most)));
    logarithms += (sizes >> kLowBits) & counts;
    counted -= counts;
  }
  const float mean =
      sum(floats_of(Words(logarithms))) / std::max(sum(floats_of(Words(counted))), 1.0f);
  return float_of(uint32_t(mean + 1) << kLowBits);
}

// The size above which an activation is an outlier: `most` times the standard deviation of those
// that are neither zero nor outliers.
inline float outlier_limit(const float* x, int64_t count, float most) {
  const float middle = geometric_mean(x, count, INFINITY);
  // Many outliers raise that mean, but not the mean of the sizes below it.
  const float far = 64 * geometric_mean(x, count, middle);
  const Ints cap = Ints{} + int32_t(bits_of(16 * middle));
  Ints nonzero{}, beyond{};
  Vec total{};
  for (int64_t first = 0; first < count; first += kRun) {
    Vec of_run{};
    MK_UNROLL
    for (int i = 0; i < kRun; i += kLanes) {
      const Ints sizes = sizes_of(load(x + first + i));
      of_run += Vec(sizes < cap ? sizes : cap);
      nonzero -= sizes > 0;
      beyond -= sizes > int32_t(bits_of(far));
    }
    total += of_run;
  }
  const float typical = 1.25f * sum(total) / std::max(sum(floats_of(Words(nonzero))), 1.0f);
  // Far from 1, a scale would leave the range of float32, so then every value is an outlier.
  if (!(1e-20f < typical && typical < 1e20f)) return 0;
  const bool are_many = 8 * sum(floats_of(Words(beyond))) > count;
  return are_many ? std::min(most * typical, far) : most * typical;
}

// Moves a run's activations of over `limit` to the token's outliers. It gives the others' largest
// size in each lane.
MK_INLINE inline Ints take_outliers(float* x, uint32_t first, float limit, Token& token) {
  Ints kept[kRun / kLanes], largest{};
  uint32_t places = 0;
  MK_UNROLL
  for (int i = 0; i < kRun / kLanes; ++i) {
    const Vec values = load(x + first + i * kLanes);
    const Ints is_outlier = sizes_of(values) > int32_t(bits_of(limit));  // as is a NaN
    places |= true_lanes(is_outlier) << i * kLanes;
    kept[i] = Ints(values) & ~is_outlier;
    largest = sizes_of(Vec(kept[i])) > largest ? sizes_of(Vec(kept[i])) : largest;
  }
  for (; places != 0; places &= places - 1) {
    const uint32_t column = first + __builtin_ctz(places);
    token.outliers.push_back({column, x[column]});
  }
  MK_UNROLL
  for (int i = 0; i < kRun / kLanes; ++i) store(x + first + i * kLanes, kept[i]);
  return largest;
}

// Takes out the activations of over `most` typical sizes, and gives each group the largest size of
// the others as its scale.
[[gnu::noinline]] inline void split(float* x, int64_t count, int64_t group, float most,
                                    Token& token) {
  const float limit = outlier_limit(x, count, most);
  token.outliers.clear();
  token.groups.resize(count / group);
  int64_t first = 0;
  for (Token::Group& own : token.groups) {
    Ints sizes = Ints{} + int32_t(bits_of(1e-30f));  // a group of zeros needs a scale too
    for (const int64_t end = first + group; first < end; first += kRun) {
      const Ints of_run = take_outliers(x, first, limit, token);
      sizes = of_run > sizes ? of_run : sizes;
    }
    own.scale = float_of(largest_lane(sizes));
  }
  token.outliers.push_back({UINT32_MAX, 0});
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

template <typename Math>
void encode(float* x, int64_t count, int64_t group, Token& token) {
  // With 16 bits, this limit lets rounding err less than a float16 result does.
  split(x, count, group, Math::kLargest == 127 ? 5 : 20, token);
  constexpr bool kIsRounded = Math::kLargest > 0;
  for (size_t g = 0; g < token.groups.size(); ++g) {
    const float scale = kIsRounded ? token.groups[g].scale * (1.0f / Math::kLargest) : 1;
    token.groups[g] = {scale, round_and_sum<kIsRounded>(x + g * group, group, scale)};
  }
  token.words.resize(count / Math::kInWord);
  for (int64_t i = 0; i < count; i += kRun) write_run<Math>(x + i, &token.words[i / Math::kInWord]);
}

}  // namespace mk
