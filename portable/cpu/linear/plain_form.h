// The form in which words hold the numbers themselves: a float32, or two bfloat16.
#pragma once

#include "linear/panels.h"

namespace mk {

// Two vectors of float32, rounded to bfloat16 and joined lane by lane.
MK_INLINE inline Words paired(Vec low, Vec high) {
  const auto rounded = [](Vec x) {
    const Words bits = Words(x), nearest = bits + 0x7fff + ((bits >> 16) & 1);
    return x != x ? Words{} + 0x7fc00000 : nearest & 0xffff0000;
  };
  return (rounded(low) >> 16) | rounded(high);
}

// `Weights` reads the weight by columns: column(k, first, count, to) gives outputs
// [first, first + count) of input k, and then zeros up to kBlock. rows() is the weight as a table,
// if its rows can be read where they lie.
template <typename AnyMath, typename Weights>
class PlainForm {
 public:
  using Math = AnyMath;
  static constexpr int kExtras = 0;

  explicit PlainForm(const Job& job) : weights_(job) {}

  void encode(Table x, int64_t done, int64_t depth, Stretch to) const {
    read_row(x, 0, done, depth, to.words);
  }

  void fill(int64_t first, int64_t count, int64_t done, int64_t depth, Stretch to) const {
    if (const Table* rows = weights_.rows()) {
      for (int64_t r = 0; r < count; ++r) {
        read_row(*rows, first + r, done, depth, to.words + r * kRowWords);
      }
      return;
    }
    alignas(64) uint32_t square[kLanes][kBlock];
    for (int64_t word = 0; word < ceil_div(depth, kInWord); word += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        read_columns(done + (word + i) * kInWord, done + depth, first, count, square[i]);
      }
      for (int64_t r = 0; r < count; r += kLanes) {
        transpose(square[0] + r, kBlock, to.words + r * kRowWords + word, kRowWords);
      }
    }
  }

  // Each run of products is summed apart, which keeps a long sum accurate.
  void add_tile(Stretch weights, Stretch tokens, int64_t depth, float* to) const {
    constexpr int64_t kRun = 128;
    for (int64_t start = 0, words = ceil_div(depth, kInWord); start < words; start += kRun) {
      Sums<Math> sums;
      for (int64_t i = start, end = std::min(words, start + kRun); i < end; ++i) {
        sums.add(weights.words + i, kRowWords, tokens.words + i * kPanel);
      }
      MK_UNROLL
      for (int i = 0; i < kTileRows * kVecs; ++i) {
        store(to + i * kLanes, load(to + i * kLanes) + sums.at[i / kVecs][i % kVecs]);
      }
    }
  }

 private:
  static constexpr int64_t kInWord = Math::kInWord, kRowWords = kPitch / kInWord;

  // Pairs are made only of tables that hold bfloat16.
  static void read_row(Table from, int64_t row, int64_t done, int64_t depth, uint32_t* to) {
    const int64_t padded = round_up(depth, kDepthUnit);
    if (kInWord == 1) return from.read(row, done, depth, padded, reinterpret_cast<float*>(to));
    char* bytes = reinterpret_cast<char*>(to);
    const char* start = from.row(row) + done * from.step;
    if (from.step == 2) {
      std::memcpy(bytes, start, 2 * depth);
    } else {
      for (int64_t i = 0; i < depth; ++i) std::memcpy(bytes + 2 * i, start + i * from.step, 2);
    }
    std::memset(bytes + 2 * depth, 0, 2 * (padded - depth));
  }

  // A word for each of the block's outputs, from the inputs at `k`. Those from `end` on are zero.
  void read_columns(int64_t k, int64_t end, int64_t first, int64_t count, uint32_t* to) const {
    alignas(64) float columns[kInWord][kBlock];
    for (int i = 0; i < kInWord; ++i) {
      if (k + i < end) {
        weights_.column(k + i, first, count, columns[i]);
      } else {
        std::fill_n(columns[i], kBlock, 0.0f);
      }
    }
    for (int64_t r = 0; r < kBlock; r += kLanes) {
      const Vec low = load(columns[0] + r), high = load(columns[kInWord - 1] + r);
      store_words(to + r, kInWord == 1 ? Words(low) : paired(low, high));
    }
  }

  const Weights weights_;
};

}  // namespace mk
