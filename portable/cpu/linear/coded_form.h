// The form in which words hold a weight's codes. A group's products are summed before its scales
// are applied: scale * dot(codes, x) + bias * sum(x).
#pragma once

#include "linear/codes.h"
#include "linear/panels.h"

namespace mk {

template <typename AnyMath>
class CodedForm {
 public:
  using Math = AnyMath;
  static constexpr int kExtras = 2;  // kRuns scales, and then as many sums or biases

  explicit CodedForm(const Job& job) : codes_(job) {}

  void encode(Table x, int64_t done, int64_t depth, Stretch to) const {
    alignas(64) float values[kDepth];
    const int64_t padded = round_up(depth, kDepthUnit);
    x.read(0, done, depth, padded, values);
    encode_activations<Math>(values, padded, codes_.group, to.words, to.extras, to.extras + kRuns);
  }

  void fill(int64_t first, int64_t count, int64_t done, int64_t depth, Stretch to) const {
    alignas(64) char bytes[kDepth * kBits / 8 + 2 * sizeof(Words)] = {};
    const int64_t group = done >> codes_.group_shift, groups = depth >> codes_.group_shift;
    for (int64_t r = 0; r < count; ++r) {
      const char* later = codes_.words.row(first + r + 4) + done * kBits / 8;
      for (int64_t i = 0; i < depth * kBits / 8; i += 64) __builtin_prefetch(later + i);
      codes_.copy(first + r, done, depth, bytes);
      uint32_t* words = to.words + r * kRowWords;
      for (int64_t s = 0; s * kStep < depth; ++s) {
        const Step<Math> step(bytes + s * kStepBytes);
        MK_UNROLL
        for (int j = 0; j < kWords; ++j) store_words(words + (s * kWords + j) * kLanes, step[j]);
      }
      float* extras = to.extras + r * 2 * kRuns;
      codes_.read_scales(first + r, group, groups, groups, extras);
      codes_.read_biases(first + r, group, groups, groups, extras + kRuns);
    }
  }

  void add_tile(Stretch weights, Stretch tokens, int64_t depth, float* to) const {
    constexpr int kLanesOfRun = 32 / kInLane, kRunsOfStep = std::max(kStep / 32, 1);
    const int64_t runs = codes_.group / 32, groups = depth >> codes_.group_shift;
    for (int64_t g = 0; g < groups; ++g) {
      Sums<Math> sums;
      // The words of 32 codes lie in a few lanes of each of a step's vectors, or fill two steps.
      for (int64_t run = g * runs; run < (g + 1) * runs; ++run) {
        constexpr int kWidth = std::min(kLanesOfRun, kLanes),
                      kVectors = kWords * kLanesOfRun / kWidth;
        int64_t word = run / kRunsOfStep * kVectors * kLanes + run % kRunsOfStep * kWidth;
        _Pragma("GCC unroll 1")
        for (int j = 0; j < kVectors; ++j, word += kLanes) {
          MK_UNROLL
          for (int i = 0; i < kWidth; ++i) {
            sums.add(weights.words + word + i, kRowWords, tokens.words + (word + i) * kPanel);
          }
        }
      }
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        const Vec scale = load(tokens.extras + g * kPanel + v * kLanes);
        const Vec total = load(tokens.extras + (kRuns + g) * kPanel + v * kLanes);
        MK_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          const float* extras = weights.extras + r * 2 * kRuns + g;
          float* output = to + r * kPanel + v * kLanes;
          Vec product = Math::floats(sums.at[r][v]);
          if constexpr (Math::kInWord == 2) product *= scale;
          store(output, load(output) + product * extras[0] + total * extras[kRuns]);
        }
      }
    }
  }

 private:
  static constexpr int kWords = Step<Math>::kWords;
  static constexpr int64_t kRowWords = kPitch / Math::kInWord;
  const Codes codes_;
};

}  // namespace mk
