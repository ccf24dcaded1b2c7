// Attention for a few rows, whose time is mostly that of reading the keys and values.
//
// It reads them where they lie, a block at a time, for bands of up to four rows. Scores are
// [row][key]. A block's values are prefetched during its scores, and the next keys during its sums.
#pragma once

#include <optional>

#include "attention/non_finite.h"
#include "attention/rowset.h"
#include "attention/stored_products.h"
#include "stop.h"

namespace mk {

// Gives the keys or the values of one head as blocks.
class BlockReader {
 public:
  BlockReader(const Attention& a, const Pages& pages)
      : a_(a), pages_(pages), groups_(a.format.bits ? pages.width / a.format.group : 0) {
    const int64_t group = a.format.bits ? a.format.group : kPair;
    const int64_t element =
        pages.data.dtype == Dtype::kFloat16 || pages.data.dtype == Dtype::kBfloat16 ? 2 : 4;
    row_bytes_ = a.format.bits ? pages.width * a.format.bits / 8 : pages.width * element;
    is_in_place = pages.data.strides[3] == element && pages.width % kPair == 0 && group >= kPair &&
                  (group & (group - 1)) == 0;
    if (groups_) factors_.emplace(2 * kMostKeys * groups_);
  }

  const StoredProducts& products() const {
    return is_in_place ? products_for(a_.format, pages_.data.dtype) : kProductsOf<Floats<float>>;
  }

  // The positions lie in one page.
  Block read(int64_t first, size_t count) {
    const size_t pairs = ceil_div(pages_.width, kPair);
    if (!is_in_place) {
      if (!copy) copy.emplace(kMostKeys, pages_.width);
      pages_.read(first, count, *copy);
      const char* data = reinterpret_cast<const char*>((*copy)[0]);
      return {{data, nullptr, nullptr, 0}, 4 * copy->stride(), 0, count, pairs};
    }
    const auto [page, slot] = pages_.locate(first);
    const char* data = pages_.data.row(page, slot);
    const int64_t stride = pages_.data.strides[1];
    if (!groups_) return {{data, nullptr, nullptr, 0}, stride, 0, count, pairs};
    float *const scales = *factors_, *const biases = scales + kMostKeys * groups_;
    widen(pages_.scales, page, slot, count, scales);
    widen(pages_.biases, page, slot, count, biases);
    const size_t log2_pairs = __builtin_ctzll(a_.format.group / kPair);
    return {{data, scales, biases, log2_pairs}, stride, groups_, count, pairs};
  }

  // It covers these positions in `steps` steps. Rows with gaps between them are asked for at once.
  Prefetcher prefetcher(int64_t first, int64_t count, int64_t steps) const {
    if (count <= 0) return {pages_.data.data, 0};
    const auto [page, slot] = pages_.locate(first);
    if (groups_) {
      prefetch_rows(pages_.scales, page, slot, count, groups_ * pages_.scales.strides[3]);
      prefetch_rows(pages_.biases, page, slot, count, groups_ * pages_.biases.strides[3]);
    }
    const bool has_gaps = pages_.data.strides[1] != row_bytes_;
    if (has_gaps) prefetch_rows(pages_.data, page, slot, count, row_bytes_);
    return {pages_.data.row(page, slot), has_gaps ? 0 : ceil_div(count * row_bytes_, steps)};
  }

  bool is_in_place;  // or else a block is a copy in float32
  std::optional<Rows> copy;

 private:
  void widen(const Tensor& from, int64_t page, int64_t slot, int64_t count, float* to) const {
    if (groups_ == 1) return from.along(1).read(page, slot, 0, count, to);
    if (from.strides[1] == groups_ * from.strides[3]) {
      return from.read(page, slot, 0, count * groups_, to);
    }
    for (int64_t j = 0; j < count; ++j) from.read(page, slot + j, 0, groups_, to + j * groups_);
  }

  MK_INLINE static void prefetch_rows(const Tensor& x, int64_t page, int64_t slot, int64_t count,
                                      int64_t bytes) {
    if (x.strides[1] <= 64) bytes = std::exchange(count, 1) * x.strides[1];
    for (int64_t j = 0; j < count; ++j) {
      for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(x.row(page, slot + j) + i, 0, 2);
    }
  }

  const Attention& a_;
  const Pages pages_;
  const int64_t groups_;
  int64_t row_bytes_;
  std::optional<Buffer<float>> factors_;  // a block's scales, and then its biases
};

class Decode {
 public:
  static constexpr int64_t kMostRows = 16;

  // A block of wide heads is shorter, so that it stays in the first-level cache.
  static int64_t block_size(const Attention& a) { return std::max(a.D, a.Dv) > 128 ? 32 : 64; }

  Decode(const Attention& a, const Rowset& rows)
      : a_(a),
        rows_(rows),
        keys_(a, Pages(a, false, rows.b, rows.h)),
        values_(a, Pages(a, true, rows.b, rows.h)) {
    const Rows query(1, a.D);
    each_band([&](int64_t band, int64_t row, int64_t size) {
      for (int64_t r = 0; r < size; ++r) {
        a.q.read(rows.b, rows.tokens[row + r], rows.heads[row + r], a.D, query[0]);
        keys_.products().reorder(query[0], pairs_, q_ + band * pairs_, r);
      }
    });
  }

  // Fills in the rows' shares of these keys. non_finite.h explains `again`.
  void attend(Range split, Matrix shares, bool again) {
    if (again) values_.is_in_place = false;
    for (int64_t r = 0; r < rows_.count; ++r) {
      std::fill_n(shares[r], Share::size(a_), 0.0f);
      Share(a_, shares[r]).top = kLowest;
      totals_[r] = Vec{};
    }
    for (int64_t first = split.first, count; first < split.stop; first += count) {
      stop_if_asked();
      count = block_at(first, split.stop);
      score(first, count, shares);
      add(first, count, shares, again);
    }
    for (int64_t r = 0; r < rows_.count; ++r) Share(a_, shares[r]).total = sum(totals_[r]);
  }

 private:
  int64_t block_at(int64_t first, int64_t stop) const {
    return std::min({block_size(a_), stop - first, a_.page_size - first % a_.page_size});
  }

  // Calls visit(band, first row, rows) for bands of about the same size.
  template <typename Visit>
  void each_band(Visit visit) const {
    for (int32_t band = 0, row = 0, size; band < bands_; ++band, row += size) {
      size = (int32_t(rows_.count) + band) / bands_;
      visit(band, row, size);
    }
  }

  int64_t steps_in(const Block& block) const { return bands_ * block.count * block.pairs; }

  void score(int64_t first, int64_t count, Matrix shares) {
    const Block keys = keys_.read(first, count);
    Prefetcher ahead = values_.prefetcher(first, count, steps_in(keys));
    const float scale = a_.scale;
    each_band([&](int64_t band, int64_t row, int64_t size) {
      alignas(64) Lanes lanes[kBandRows];
      keys_.products().keys[size - 1](keys, q_ + band * pairs_, lanes, ahead);
      for (int64_t r = 0; r < size; ++r) {
        for (int64_t j = count; j % kLanes; ++j) store(lanes[r][j], Vec{});
        for (int64_t j = 0; j < count; j += kLanes) {
          store(weights_[row + r] + j, sum_each(lanes[r][j]) * scale);
        }
      }
    });
    for (int64_t r = 0; r < rows_.count; ++r) {
      adjust(r, first, count);
      weigh(r, count, Share(a_, shares[r]).top);
    }
  }

  // Applies the softcap and the masks to a row's scores, and pads them with -inf to whole vectors.
  void adjust(int64_t r, int64_t first, int64_t count) {
    float* const scores = weights_[r];
    for (int64_t j = 0; a_.softcap && j < count; j += kLanes) {
      store(scores + j, capped(load(scores + j) + rows_.shift(a_, r), a_.softcap));
    }
    add_bias(a_, rows_.b, rows_.tokens[r], rows_.heads[r], first, count, scores, 1);
    hide_unseen(a_, rows_.b, rows_.tokens[r], first, count, scores, 1, -INFINITY);
    const int64_t start = std::clamp<int64_t>(rows_.ranges[r].first - first, 0, count);
    const int64_t stop = std::clamp<int64_t>(rows_.ranges[r].stop - first, start, count);
    std::fill(scores, scores + start, -INFINITY);
    std::fill(scores + stop, scores + round_up(count, kLanes), -INFINITY);
  }

  // Turns a row's scores into weights, and raises its greatest score.
  void weigh(int64_t r, int64_t count, float& top) {
    float* const scores = weights_[r];
    Vec most = splat(top), total{};
    for (int64_t j = 0; j < count; j += kLanes) most = greater(load(scores + j), most);
    most = greatest(most);
    for (int64_t j = 0; j < count; j += kLanes) {
      const Vec weight = exp(load(scores + j) - most);
      store(scores + j, weight);
      total += weight;
    }
    const Vec kept = exp(top - most);
    totals_[r] = totals_[r] * kept + total;
    kept_[r] = kept[0];
    top = most[0];
  }

  void add(int64_t first, int64_t count, Matrix shares, bool again) {
    const Block values = values_.read(first, count);
    std::vector<MatrixEntry> taken;
    if (again) taken = take_non_finite(*values_.copy, count, a_.Dv);
    // A thread's next task is most often the next split, so this looks past the end of one.
    const int64_t next = first + count;
    Prefetcher ahead = keys_.prefetcher(next, block_at(next, rows_.hull.stop), steps_in(values));
    each_band([&](int64_t, int64_t r, int64_t size) {
      values_.products().values[size - 1](values, weights_ + r, kept_ + r, shares.from(r, 0),
                                          ahead);
    });
    add_where_seen(a_, rows_, first, taken,
                   [&](int64_t r, int64_t d) -> float& { return shares[r][d]; });
  }

  const Attention& a_;
  const Rowset& rows_;
  const int32_t bands_ = ceil_div(rows_.count, kBandRows), pairs_ = ceil_div(a_.D, kPair);
  BlockReader keys_, values_;
  const Buffer<QueryPairs> q_{bands_ * pairs_};
  alignas(64) Weights weights_[kMostRows];
  Vec totals_[kMostRows];
  float kept_[kMostRows];  // the factor for each row's earlier sums
};

}  // namespace mk
