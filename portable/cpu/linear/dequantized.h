// A transposed weight has its groups along the outputs, so its numbers are worked out in full.
#pragma once

#include "formats.h"
#include "functions.h"
#include "linear/codes.h"
#include "linear/schedule.h"

namespace mk {

// The `Weights` of `Panels`.
class Dequantized {
 public:
  explicit Dequantized(const Job& job)
      : codes_(job.matrix(job.a.weight)),
        scales_(job.matrix(job.a.scales)),
        biases_(job.matrix(job.a.biases)),
        group_shift_(__builtin_ctzll(job.a.group)) {}

  const Table* rows() const { return nullptr; }

  void column(int64_t k, int64_t first, int64_t count, float* to) const {
    alignas(64) char bytes[kBlock * kBits / 8 + sizeof(Words)];
    __builtin_prefetch(codes_.row(k + 16) + first * kBits / 8);
    copy_codes(k, first, count, bytes);
    for (int64_t i = 0; i < count; i += kRun) {
      const int64_t group = (first + i) >> group_shift_;
      const char* scale = scales_.row(k) + group * scales_.step;
      if constexpr (kMode == Mode::affine) {
        const float bias = scalar_of(biases_.row(k) + group * biases_.step, biases_.dtype);
        decode(bytes + i * kBits / 8, splat(scalar_of(scale, scales_.dtype)), splat(bias), to + i);
      } else {
        const Vec scales = scales_of(Words{} + uint8_t(*scale));
        decode(bytes + i * kBits / 8, scales, biases_of(scales), to + i);
      }
    }
    std::fill(to + count, to + kBlock, 0.0f);
  }

 private:
  // Lane i takes the code that starts at bit First + i * kBits.
  template <int First, int Later>
  struct WordOfLane {
    static constexpr uint32_t of(size_t i) { return (First + i * kBits) / 32 + Later; }
  };
  template <int First>
  struct ShiftOfLane {
    static constexpr uint32_t of(size_t i) { return (First + i * kBits) % 32; }
  };

  // Whole runs, and then a vector of zeros.
  void copy_codes(int64_t row, int64_t first, int64_t count, char* to) const {
    const char* from = codes_.row(row) + first * kBits / 32 * codes_.step;
    const int64_t bytes = count * kBits / 8;
    if (codes_.step == 4) {
      std::memcpy(to, from, bytes);
    } else {
      for (int64_t i = 0; i < bytes / 4; ++i) std::memcpy(to + 4 * i, from + i * codes_.step, 4);
    }
    store_words(to + bytes, Words{});
  }

  // The codes of a run from `Code` on.
  template <int Code = 0>
  MK_INLINE static void decode(const char* from, Vec scale, Vec bias, float* to) {
    constexpr int kFirst = Code * kBits % 8;
    const Words words = load_words(from + Code * kBits / 8);
    const Words shifts = numbered<ShiftOfLane<kFirst>>(EveryLane());
    Words bits = shuffled<WordOfLane<kFirst, 0>>(words, words, EveryLane()) >> shifts;
    if constexpr (32 % kBits != 0) {
      bits |= shuffled<WordOfLane<kFirst, 1>>(words, words, EveryLane()) << 1 << (31 - shifts);
    }
    store(to + Code, numbers_of(bits & kCodeMask) * scale + bias);
    if constexpr (Code + kLanes < kRun) decode<Code + kLanes>(from, scale, bias, to);
  }

  const Table codes_, scales_, biases_;
  const int64_t group_shift_;
};

}  // namespace mk
