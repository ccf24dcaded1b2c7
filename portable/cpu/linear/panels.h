// The product of float weights with many tokens. A vector holds tokens, so each weight is broadcast
// from a row of a small block, which is read once for all of a task's tokens.
#pragma once

#include "linear/arithmetic.h"
#include "linear/schedule.h"

namespace mk {

constexpr int64_t kDepth = 1024;     // numbers in a stretch
constexpr int64_t kDepthUnit = 128;  // a stretch is padded with zeros to a multiple of this
// A tile's sums fill most registers. A block ends in a shorter tile if these do not divide it.
constexpr int kTileRows = kLanes > 8 ? 8 : kLanes == 8 ? 6 : 4;
constexpr int kLastTileRows = kBlock % kTileRows ? kBlock % kTileRows : kTileRows;
// The words from one row of a block to the next. The padding spreads them over the cache's sets.
constexpr int64_t kPitch = kDepth + 16;

// Two vectors of float32, rounded to bfloat16 and joined lane by lane.
MK_INLINE inline Words paired(Vec low, Vec high) {
  const auto rounded = [](Vec x) {
    const Words bits = Words(x), nearest = bits + 0x7fff + ((bits >> 16) & 1);
    return x != x ? Words{} + 0x7fc00000 : nearest & 0xffff0000;
  };
  return (rounded(low) >> 16) | rounded(high);
}

// A word holds a float32, or two bfloat16.
//
// `Weights` reads the weight by columns: column(k, first, count, to) gives outputs
// [first, first + count) of input k, and then zeros up to kBlock. rows() is the weight as a table,
// if its rows can be read where they lie.
template <typename Math, typename Weights>
class Panels : public Product {
 public:
  explicit Panels(const Job& job) : Product(job), weights_(job) {}

  int64_t bands() const override { return ceil_div(job_.count, kPanel); }

  void pack(int64_t band) override {
    const Buffer<uint32_t> words(kPanel * kRowWords);
    const int64_t tokens = std::min<int64_t>(kPanel, job_.count - band * kPanel);
    std::fill(words + tokens * kRowWords, words + kPanel * kRowWords, 0);
    for (int64_t done = 0; done < job_.a.K; done += kDepth) {
      const int64_t depth = std::min(kDepth, job_.a.K - done);
      for (int64_t i = 0; i < tokens; ++i) {
        read_row(job_.x(band * kPanel + i), 0, done, depth, words + i * kRowWords);
      }
      for (int64_t i = 0; i < round_up(depth, kDepthUnit) / kInWord; i += kLanes) {
        for (int64_t t = 0; t < kPanel; t += kLanes) {
          transpose(words + t * kRowWords + i, kRowWords, panel_at(band, done) + i * kPanel + t,
                    kPanel);
        }
      }
    }
  }

  void multiply(int64_t first, int64_t count, int64_t band, int64_t end) const override {
    const Buffer<uint32_t> words(kBlock * kRowWords);
    const Rows sums((end - band) * kBlock, kPanel);
    // The last tile may reach past the last row.
    const int64_t rows = std::min(round_up(count, kTileRows), kBlock);
    std::fill(words + count * kRowWords, words + rows * kRowWords, 0);
    for (int64_t done = 0; done < job_.a.K; done += kDepth) {
      stop_if_asked();
      const int64_t depth = std::min(kDepth, job_.a.K - done);
      read_block(first, count, done, depth, words);
      for (int64_t b = band; b < end; ++b) {
        for (int64_t r = 0; r < count; r += kTileRows) {
          const auto add = r + kTileRows <= kBlock ? add_tile<kTileRows> : add_tile<kLastTileRows>;
          add(words + r * kRowWords, panel_at(b, done), depth, sums[(b - band) * kBlock + r]);
        }
      }
    }
    for (int64_t b = band; b < end; ++b) write(sums[(b - band) * kBlock], b, first, count);
  }

 private:
  static constexpr int64_t kInWord = Math::kInWord, kRowWords = kPitch / kInWord;

  // A stretch of a band's tokens, with the tokens last.
  uint32_t* panel_at(int64_t band, int64_t done) const {
    return words_ + (band * padded_ + done) / kInWord * kPanel;
  }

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

  void read_block(int64_t first, int64_t count, int64_t done, int64_t depth, uint32_t* to) const {
    if (const Table* rows = weights_.rows()) {
      for (int64_t r = 0; r < count; ++r)
        read_row(*rows, first + r, done, depth, to + r * kRowWords);
      return;
    }
    alignas(64) uint32_t square[kLanes][kBlock];
    for (int64_t word = 0; word < ceil_div(depth, kInWord); word += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        read_columns(done + (word + i) * kInWord, done + depth, first, count, square[i]);
      }
      for (int64_t r = 0; r < count; r += kLanes) {
        transpose(square[0] + r, kBlock, to + r * kRowWords + word, kRowWords);
      }
    }
  }

  // Adds the products of R rows with a panel. Each run of them is summed apart, which keeps
  // a long sum accurate.
  template <int R>
  static void add_tile(const uint32_t* weights, const uint32_t* panel, int64_t depth, float* to) {
    constexpr int64_t kRunLength = 128;
    for (int64_t start = 0, words = ceil_div(depth, kInWord); start < words; start += kRunLength) {
      Vec sums[R][kVecs] = {};
      for (int64_t i = start, end = std::min(words, start + kRunLength); i < end; ++i) {
        Words x[kVecs];
        MK_UNROLL
        for (int v = 0; v < kVecs; ++v)
          x[v] = Words(in_register(Vec(load_words(panel + i * kPanel + v * kLanes))));
        MK_UNROLL
        for (int r = 0; r < R; ++r) {
          const Words weight = Words{} + weights[r * kRowWords + i];
          MK_UNROLL
          for (int v = 0; v < kVecs; ++v) sums[r][v] = Math::add(sums[r][v], x[v], weight);
        }
      }
      MK_UNROLL
      for (int i = 0; i < R * kVecs; ++i) {
        store(to + i * kLanes, load(to + i * kLanes) + sums[i / kVecs][i % kVecs]);
      }
    }
  }

  void write(const float* sums, int64_t band, int64_t first, int64_t count) const {
    alignas(64) float outputs[kPanel][kBlock];
    for (int64_t r = 0; r < count; r += kLanes) {
      for (int64_t t = 0; t < kPanel; t += kLanes) {
        transpose(sums + r * kPanel + t, kPanel, outputs[t] + r, kBlock);
      }
    }
    for (int64_t t = 0; t < kPanel && band * kPanel + t < job_.count; ++t) {
      job_.finish(band * kPanel + t, first, count, outputs[t]);
    }
  }

  const Weights weights_;
  const int64_t padded_ = round_up(job_.a.K, kDepthUnit);
  const Buffer<uint32_t> words_{bands() * padded_ / kInWord * kPanel};
};

}  // namespace mk
