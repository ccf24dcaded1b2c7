// Attention for many rows, whose time is mostly that of the two products.
//
// It copies a block of keys and values to float32, and shows it to each band of kPanel rows. A band
// holds its queries and sums as [channel][row] and its scores as [key][row], so the softmax needs
// no shuffle. Blocks start at multiples of their size, so no row's result depends on its
// neighbours.
#pragma once

#include <vector>

#include "attention/non_finite.h"
#include "attention/rowset.h"
#include "attention/shuffles.h"
#include "products.h"
#include "stop.h"

namespace mk {

class Prefill {
 public:
  static constexpr int64_t kBlock = 96;

  Prefill(const Attention& a, const Rowset& rows) : a_(a), rows_(rows) {
    const Rows by_row(kPanel, a.D);
    for (int64_t first = 0; first < rows.count; first += kPanel) {
      Band& band = bands_[first / kPanel];
      band.first = first;
      band.count = std::min<int64_t>(kPanel, rows.count - first);
      band.q = {queries_ + first * by_row.stride(), kPanel};
      band.sums = {sums_ + first * sum_channels_, kPanel};
      for (int64_t i = 0, r = first; i < band.count; ++i, ++r) {
        a.q.read(rows.b, rows.tokens[r], rows.heads[r], a.D, by_row[i]);
        band.hull = band.hull.with(rows.ranges[r]);
        band.starts[i] = rows.ranges[r].first;
        band.stops[i] = rows.ranges[r].stop;
        band.shifts[i] = rows.shift(a, r);
      }
      transpose_panels(by_row, kPanel, by_row.stride(), band.q);
    }
  }

  // Fills in the rows' shares of these keys. non_finite.h explains `again`.
  void attend(Range split, Matrix shares, bool again) {
    for (Band& band : bands_) {
      std::fill_n(band.sums[0], sum_channels_ * kPanel, 0.0f);
      std::fill_n(band.tops, kPanel, kLowest);
      std::fill_n(band.totals, kPanel, 0.0f);
    }
    const Pages keys(a_, false, rows_.b, rows_.h), values(a_, true, rows_.b, rows_.h);
    for (int64_t first = split.first, stop; first < split.stop; first = stop) {
      stop_if_asked();
      stop = std::min<int64_t>(round_up(first + 1, kBlock), split.stop);
      keys.read(first, stop - first, k_);
      values.read(first, stop - first, v_);
      std::vector<MatrixEntry> taken;
      if (again) taken = take_non_finite(v_, stop - first, a_.Dv);
      for (Band& band : bands_) absorb(band, first, stop);
      add_where_seen(a_, rows_, first, taken, [&](int64_t r, int64_t d) -> float& {
        return bands_[r / kPanel].sums[d][r % kPanel];
      });
    }
    for (const Band& band : bands_) {
      transpose_panels(band.sums, round_up(a_.Dv, kPanel), kPanel, shares.from(band.first, 0));
      for (int64_t i = 0; i < band.count; ++i) {
        const Share share(a_, shares[band.first + i]);
        share.top = band.tops[i];
        share.total = band.totals[i];
      }
    }
  }

 private:
  struct Band {
    int64_t first, count;  // of its rows
    Range hull;
    Matrix q, sums;
    int32_t starts[kPanel], stops[kPanel];
    float shifts[kPanel], tops[kPanel], totals[kPanel];
  };

  static void transpose_panels(Matrix from, int64_t rows, int64_t columns, Matrix to) {
    for (int64_t i = 0; i < rows; i += kLanes) {
      for (int64_t j = 0; j < columns; j += kLanes) {
        transpose(from[i] + j, from.stride, to[j] + i, to.stride);
      }
    }
  }

  // Takes in those keys of the block [start, stop) that any of the band's rows sees.
  void absorb(Band& band, int64_t start, int64_t stop) const {
    const int64_t first = std::max<int64_t>(start, band.hull.first);
    const int64_t count = std::min<int64_t>(stop, band.hull.stop) - first;
    if (count <= 0) return;
    alignas(64) float memory[kBlock * kPanel], kept[kPanel];
    const Matrix scores{memory, kPanel}, k = k_.from(first - start, 0),
                                         v = v_.from(first - start, 0);
    // With 16-bit queries, the rounding of the result hides that of a long sum.
    (a_.q.dtype == Dtype::kFloat32 ? multiply_panel_accurately : multiply_panel)(k, count, band.q,
                                                                                 a_.D, scores);
    const bool is_plain = !a_.softcap && !a_.bias.data && !a_.seen.data;
    if (!is_plain) adjust(band, first, count, scores);
    weigh(band, first, count, is_plain ? a_.scale : 1, scores, kept);
    int64_t d = 0;
    for (; a_.Dv - d > 4; d += 6)
      add_values<6>(v.from(0, d), scores, count, kept, band.sums.from(d, 0));
    if (d < a_.Dv) add_values<4>(v.from(0, d), scores, count, kept, band.sums.from(d, 0));
  }

  // Applies the scale, the softcap, and the masks that have an entry for each key.
  void adjust(const Band& band, int64_t first, int64_t count, Matrix scores) const {
    for (int64_t i = 0; i < count * kPanel; i += kLanes) {
      const Vec scaled = load(scores[0] + i) * float(a_.scale);
      store(scores[0] + i,
            a_.softcap ? capped(scaled + load(band.shifts + i % kPanel), a_.softcap) : scaled);
    }
    for (int64_t i = 0, r = band.first; i < band.count; ++i, ++r) {
      add_bias(a_, rows_.b, rows_.tokens[r], rows_.heads[r], first, count, scores[0] + i, kPanel);
      hide_unseen(a_, rows_.b, rows_.tokens[r], first, count, scores[0] + i, kPanel, -INFINITY);
    }
  }

  // Turns scores into weights. `kept` receives the factor for each row's earlier sums.
  static void weigh(Band& band, int32_t first, int32_t count, float scale, Matrix scores,
                    float* kept) {
    for (int i = 0; i < kPanel; i += kLanes) {
      const Ints starts = Ints(load_words(band.starts + i)),
                 stops = Ints(load_words(band.stops + i));
      const Vec top = load(band.tops + i);
      Vec most = top, total{};
      Ints key = Ints{} + first;
      for (int32_t j = 0; j < count; ++j, key += 1) {
        const Vec score =
            ((key >= starts) & (key < stops)) ? load(scores[j] + i) * scale : splat(-INFINITY);
        store(scores[j] + i, score);
        most = greater(score, most);
      }
      for (int32_t j = 0; j < count; ++j) {
        const Vec weight = exp(load(scores[j] + i) - most);
        store(scores[j] + i, weight);
        total += weight;
      }
      const Vec factor = exp(top - most);
      store(kept + i, factor);
      store(band.tops + i, most);
      store(band.totals + i, load(band.totals + i) * factor + total);
    }
  }

  // For R channels. Summing a block apart, and only then adding it, keeps a long sum accurate.
  template <int R>
  static void add_values(Matrix v, Matrix weights, int64_t count, const float* kept, Matrix sums) {
    Tile<R> tile;
    tile.add_transposed(v, weights, count);
    tile.add_to_scaled(sums, kept);
  }

  const Attention& a_;
  const Rowset& rows_;
  // Tiles reach a few keys and channels past the last. The spare panel of a row also keeps a column
  // from falling into one set of the cache.
  const int64_t sum_channels_ = round_up(a_.Dv, kPanel) + 2;
  const Rows k_{kBlock + 6, a_.D}, v_{kBlock, a_.Dv + kPanel};
  std::vector<Band> bands_ = std::vector<Band>(ceil_div(rows_.count, kPanel));
  const Buffer<float> queries_{round_up(rows_.count, kPanel) * round_up(a_.D, kPanel)};
  const Buffer<float> sums_{round_up(rows_.count, kPanel) * sum_channels_};
};

}  // namespace mk
