// Reading a quantized weight. The build defines MK_BITS, and MK_MXFP4 as 0 or 1.
//
// A row is a stream of codes, lowest bit first. A weight is scale * code + bias, with one scale and
// bias for each group. In mxfp4 a code is a 4-bit float, and a scale is a power of two.
#pragma once

#include "linear/operands.h"

namespace mk {

constexpr int kBits = MK_BITS;
constexpr bool kIsMxfp4 = MK_MXFP4;
// A step is the codes of one vector, in which each lane takes kInLane neighbours.
constexpr int kInLane = kBits <= 4 ? 8 : 4, kStep = kInLane * kLanes;
constexpr int kStepBytes = kStep * kBits / 8;
constexpr uint32_t kCodeMask = (1u << kBits) - 1;

// Lane i starts with the `Width` bits from bit First + i * Width on. It reads a whole vector.
template <int Width, int First = 0>
class Fields {
 public:
  MK_INLINE static Words at(const char* from) {
    const Words words = in_order(load_words(from));
    if constexpr (Width == 32) return words;
    const Words shifts = numbered<Shift>(EveryLane());
    const Words low = shuffled<Word<0>>(words, words, EveryLane()) >> shifts;
    if constexpr (32 % Width == 0) return low;
    return low | (shuffled<Word<1>>(words, words, EveryLane()) << 1 << (31 - shifts));
  }

 private:
  template <int Next>
  struct Word {
    static constexpr uint32_t of(size_t i) { return (First + i * Width) / 32 + Next; }
  };
  struct Shift {
    static constexpr uint32_t of(size_t i) { return (First + i * Width) % 32; }
  };
};

// The whole numbers that codes stand for. Those of mxfp4 are doubled, and its scales halved.
template <typename Numbers>
MK_INLINE inline Numbers values_of(Numbers codes) {
  if constexpr (!kIsMxfp4) return codes;
  const Numbers size = codes & 7, is_negative = codes > 7;
  const Numbers value = size + ((size > 4) & (size - 4)) + ((size == 7) & 2);  // 0 to 4, 6, 8, 12
  return (value ^ is_negative) - is_negative;
}

// A step's codes as the kWords vectors of `Math`. In vector j, a lane has its code j, and in a pair
// also its code j + kWords. The activations are put into the same order.
template <typename Math>
class Step {
 public:
  static constexpr int kWords = kInLane / Math::kInWord;

  Step() = default;
  MK_INLINE explicit Step(const char* from) : fields_(Fields<kInLane * kBits>::at(from)) {
    constexpr int kHalf = kWords * kBits;
    if constexpr (Math::kInWord == 2 && kHalf != 16) {
      fields_ = (fields_ & 0xffff) | (fields_ >> kHalf << 16);
    }
  }

  MK_INLINE Words operator[](int j) const {
    using Halves = uint16_t __attribute__((vector_size(sizeof(Words))));
    if (Math::kInWord == 2 && (j + 1) * kBits == 16) {  // the top codes of a pair need no mask
      return Words(values_of(Shorts(Halves(fields_) >> (j * kBits))));
    }
    const Words shifted = fields_ >> (j * kBits);
    if constexpr (Math::kInWord == 2)
      return Words(values_of(Shorts(shifted & kCodeMask * 0x10001)));
    return Words(__builtin_convertvector(values_of(Ints(shifted & kCodeMask)), Vec));
  }

 private:
  Words fields_;
};

// The codes, scales and biases of one job.
struct Codes {
  explicit Codes(const Job& job)
      : words(job.matrix(job.a.weight)),
        scales(job.matrix(job.a.scales)),
        biases(job.matrix(job.a.biases)),
        group(job.a.group),
        group_shift(__builtin_ctzll(group)) {}

  // Copies a row's codes [first, first + count), which are whole groups, and then a vector of
  // zeros.
  void copy(int64_t row, int64_t first, int64_t count, char* to) const {
    const char* from = words.row(row) + first * kBits / 32 * words.step;
    const int64_t bytes = count * kBits / 8;
    if (words.step == 4) {
      std::memcpy(to, from, bytes);
    } else {
      for (int64_t i = 0; i < bytes / 4; ++i) std::memcpy(to + 4 * i, from + i * words.step, 4);
    }
    store_words(to + bytes, Words{});
  }

  // Without gaps, the scales or the biases of several rows can be read as one row.
  bool has_gaps(int64_t groups) const {
    return scales.row_step != groups * scales.step || biases.row_step != groups * biases.step;
  }

  // Those of groups [first, first + count), and then zeros up to `padded`.
  void read_scales(int64_t row, int64_t first, int64_t count, int64_t padded, float* to) const {
    if constexpr (!kIsMxfp4) return scales.read(row, first, count, padded, to);
    const char* from = scales.row(row) + first * scales.step;
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t exponent = uint8_t(from[i * scales.step]);
      to[i] = exponent == 0 ? 0.0f : float_of((exponent - 1) << 23);
    }
    std::fill(to + count, to + padded, 0.0f);
  }

  void read_biases(int64_t row, int64_t first, int64_t count, int64_t padded, float* to) const {
    if constexpr (!kIsMxfp4) return biases.read(row, first, count, padded, to);
    std::fill_n(to, padded, 0.0f);
  }

  const Table words, scales, biases;
  const int64_t group, group_shift;
};

// Turns `count` activations, in whole groups and with zeros up to a whole step, into words in the
// order of `Step`. Each group also gives a scale, and the sum of its activations.
//
// As integers, a group's largest activation is 32,767, so an outlier costs only its own group some
// of 16 bits. The sum is that of the rounded values, so that it cancels what the codes' mean adds.
template <typename Math>
void encode_activations(float* x, int64_t count, int64_t group, uint32_t* words, float* scales,
                        float* sums) {
  constexpr bool kIsRounded = Math::kInWord == 2;
  for (int64_t g = 0; g * group < count; ++g) {
    float* values = x + g * group;
    const float scale = kIsRounded ? std::max(largest_size(values, group), 1e-30f) / 32767 : 1.0f;
    Vec total{};
    for (int64_t i = 0; i < group; i += kLanes) {
      // Adding this rounds to a whole number, and leaves that in the low 16 bits.
      constexpr float kRounder = kIsRounded ? 0x1.8p23f : 0.0f;
      const Vec rounded = load(values + i) * (1 / scale) + kRounder;
      store(values + i, rounded);
      total += rounded - kRounder;
    }
    scales[g] = scale;
    sums[g] = scale * sum(total);
  }

  using Number = std::conditional_t<kIsRounded, uint16_t, uint32_t>;
  constexpr int kWords = Step<Math>::kWords, kInVector = kStep / kWords;
  for (int64_t first = 0; first < count; first += kStep, words += kWords * kLanes) {
    Number given[kStep], ordered[kWords][kInVector];
    for (int i = 0; i < kStep; ++i) given[i] = Number(bits_of(x[first + i]));
    _Pragma("GCC unroll 1")
    for (int i = 0; i < kInVector; ++i) {
      MK_UNROLL
      for (int j = 0; j < kWords; ++j) ordered[j][i] = given[i * kWords + j];
    }
    std::memcpy(words, ordered, sizeof ordered);
  }
}

}  // namespace mk
