// The product for many tokens. A vector holds tokens, so each weight is broadcast from a row of a
// small block, which is unpacked once for all of a task's tokens.
//
// A `Form` says how numbers become words:
//   Math                  the kind of product
//   kExtras               the floats that a token or a weight row has for each run of 32 numbers
//   encode(...)           a stretch of one token
//   fill(...)             the same stretch of a block's weight rows
//   add_tile(...)         adds the products of kTileRows of those rows with a panel of tokens
#pragma once

#include "linear/schedule.h"

namespace mk {

constexpr int64_t kDepth = 1024;     // numbers in a stretch
constexpr int64_t kDepthUnit = 128;  // a stretch is padded with zeros to a multiple of this
constexpr int kTileRows = kLanes > 8 ? 8 : 4;
constexpr int64_t kRuns = kDepth / 32;
// The words from one unpacked row to the next. The padding spreads the rows over the cache's sets.
constexpr int64_t kPitch = kDepth + 16;

// A stretch of a token, of a panel of tokens or of some weight rows. A panel has its tokens last.
struct Stretch {
  uint32_t* words;
  float* extras;
};

template <typename Math>
struct Sums {
  // The weights are a column of kTileRows words, and the tokens a row of kPanel.
  MK_INLINE void add(const uint32_t* weights, int64_t pitch, const uint32_t* tokens) {
    Words x[kVecs];
    MK_UNROLL
    for (int v = 0; v < kVecs; ++v) x[v] = load_words(tokens + v * kLanes);
    MK_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const Words weight = Words{} + weights[r * pitch];
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) at[r][v] = Math::add(at[r][v], x[v], weight);
    }
  }

  typename Math::Sum at[kTileRows][kVecs] = {};
};

template <typename Form>
class Panels : public Product {
 public:
  explicit Panels(const Job& job) : Product(job), form_(job) {}

  int64_t bands() const override { return ceil_div(job_.count, kPanel); }

  void pack(int64_t band) override {
    const Buffer<uint32_t> words(kPanel * kRowWords);
    const Buffer<float> extras(kPanel * kRowExtras);
    const int64_t tokens = std::min<int64_t>(kPanel, job_.count - band * kPanel);
    std::fill(words + tokens * kRowWords, words + kPanel * kRowWords, 0);
    std::fill(extras + 0, extras + kPanel * kRowExtras, 0.0f);
    for (int64_t done = 0; done < job_.a.K; done += kDepth) {
      const int64_t depth = std::min(kDepth, job_.a.K - done);
      for (int64_t i = 0; i < tokens; ++i) {
        const Stretch to{words + i * kRowWords, extras + i * kRowExtras};
        form_.encode(job_.x(band * kPanel + i), done, depth, to);
      }
      const Stretch panel = panel_at(band, done);
      tokens_last(words, kRowWords, round_up(depth, kDepthUnit) / kInWord, panel.words);
      tokens_last(extras, kRowExtras, kRowExtras, panel.extras);
    }
  }

  void multiply(int64_t first, int64_t count, int64_t band, int64_t end) const override {
    const Buffer<uint32_t> words(kBlock * kRowWords);
    const Buffer<float> extras(kBlock * kRowExtras);
    const Rows sums((end - band) * kBlock, kPanel);
    // The last tile may reach past the last row.
    const int64_t rows = round_up(count, kTileRows);
    std::fill(words + count * kRowWords, words + rows * kRowWords, 0);
    std::fill(extras + count * kRowExtras, extras + rows * kRowExtras, 0.0f);
    for (int64_t done = 0; done < job_.a.K; done += kDepth) {
      stop_if_asked();
      const int64_t depth = std::min(kDepth, job_.a.K - done);
      form_.fill(first, count, done, depth, {words, extras});
      for (int64_t b = band; b < end; ++b) {
        for (int64_t r = 0; r < count; r += kTileRows) {
          const Stretch tile{words + r * kRowWords, extras + r * kRowExtras};
          form_.add_tile(tile, panel_at(b, done), depth, sums[(b - band) * kBlock + r]);
        }
      }
    }
    for (int64_t b = band; b < end; ++b) write(sums[(b - band) * kBlock], b, first, count);
  }

 private:
  static constexpr int64_t kInWord = Form::Math::kInWord, kRowWords = kPitch / kInWord;
  static constexpr int64_t kRowExtras = Form::kExtras * kRuns;

  static void tokens_last(const void* from, int64_t pitch, int64_t count, void* to) {
    for (int64_t i = 0; i < count; i += kLanes) {
      for (int64_t t = 0; t < kPanel; t += kLanes) {
        transpose(static_cast<const char*>(from) + 4 * (t * pitch + i), pitch,
                  static_cast<char*>(to) + 4 * (i * kPanel + t), kPanel);
      }
    }
  }

  Stretch panel_at(int64_t band, int64_t done) const {
    return {words_ + (band * padded_ + done) / kInWord * kPanel,
            extras_ + (band * stretches_ + done / kDepth) * kRowExtras * kPanel};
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

  const Form form_;
  const int64_t padded_ = round_up(job_.a.K, kDepthUnit), stretches_ = ceil_div(job_.a.K, kDepth);
  const Buffer<uint32_t> words_{bands() * padded_ / kInWord * kPanel};
  const Buffer<float> extras_{bands() * stretches_ * kRowExtras * kPanel};
};

}  // namespace mk
