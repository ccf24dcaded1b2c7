// Attention on a CPU, with an online softmax.
//
// A row is a query token and one of a key head's G query heads. A task owns up to kTile rows of one
// key head, and one split of their keys. It decodes kBlock keys at a time, and shows them to each
// band of W rows. Scores are [key][W], so the softmax needs no shuffle. Wide bands suit prefill,
// and bands of four suit decoding.
#include <cfloat>
#include <cmath>
#include <vector>

#include "entry.h"
#include "functions.h"
#include "attention/non_finite.h"
#include "attention/pages.h"
#include "attention/scores.h"
#include "pool.h"
#include "products.h"

namespace mk {
namespace {

constexpr int kTile = 128, kBlock = 48, kNarrow = 4;
// Stands for the greatest of no scores, where -inf would make NaN.
constexpr float kLowest = -FLT_MAX;

struct Rowset {
  Rowset(const Attention& a, int64_t index) : G(a.H / a.Hk) {
    const int64_t tiles = ceil_div(a.Tq * G, kTile);
    first = index % tiles * kTile;
    count = std::min<int64_t>(kTile, a.Tq * G - first);
    h = index / tiles % a.Hk;
    b = index / tiles / a.Hk;
  }

  int64_t token(int64_t row) const { return (first + row) / G; }
  int64_t head(int64_t row) const { return h * G + (first + row) % G; }

  int64_t G, first, count, h, b;
};

// A row's share from one split: Dv weighted sums, the greatest score, and the sum of weights.
void write_row(const Attention& a, const Rowset& rows, int64_t row, float* share) {
  const float top = share[a.Dv];
  float total = share[a.Dv + 1];
  // A row that sees keys, all with a score of -inf, has no softmax.
  if (total == 0 && !range_of(a, rows.b, rows.token(row)).empty()) total = NAN;
  for (int64_t d = 0; d < a.Dv; ++d) share[d] = total == 0 ? 0 : share[d] / total;
  a.y.write(rows.b, rows.token(row), rows.head(row), a.Dv, share);
  *reinterpret_cast<float*>(a.lse.row(rows.b, rows.token(row), rows.head(row))) =
      top + std::log(total);
}

template <int W>
class Band {
 public:
  // A narrow band keeps q and its sums as [row][channel], and a wide one as [channel][row].
  static constexpr bool kIsNarrow = W == kNarrow;

  Band(const Attention& a, const Rowset& rows, int64_t first, float* scratch)
      : a_(a),
        b_(rows.b),
        q_(kIsNarrow ? Rows(W, a.D) : Rows(a.D, W)),
        sums_(kIsNarrow ? Rows(W, a.Dv) : Rows(round_up(a.Dv, 4), W)) {
    std::fill_n(top_, kPanel, kLowest);
    for (int r = 0; r < W && first + r < rows.count; ++r) {
      const int64_t token = rows.token(first + r);
      tokens_[r] = token;
      ranges_[r] = range_of(a, rows.b, token);
      hull = hull.with(ranges_[r]);
      shared_ = {std::max(shared_.first, ranges_[r].first),
                 std::min(shared_.stop, ranges_[r].stop)};
      a.q.read(rows.b, token, rows.head(first + r), a.D, scratch);
      for (int64_t d = 0; d < a.D; ++d) (kIsNarrow ? q_[r][d] : q_[d][r]) = scratch[d];
      if (a.shifts.data == nullptr) continue;
      const char* shift = a.shifts.row(rows.b, token, rows.head(first + r));
      for (int i = r; i < kPanel; i += W) shifts_[i] = *reinterpret_cast<const float*>(shift);
    }
  }

  void absorb(int64_t first, int64_t count, Matrix k, Matrix v) {
    if (first >= hull.stop || first + count <= hull.first) return;
    alignas(64) float scores[kBlock * W];
    if (kIsNarrow) {
      multiply_transposed(k, count, q_, W, q_.stride(), {scores, W});
    } else {
      multiply_panel_accurately(k, count, q_, a_.D, {scores, W});
    }
    alignas(64) float kept[kPanel];
    weigh(first, count, scores, kept);
    const Matrix weights{scores, W}, sums = sums_;
    for (int64_t d = 0; d < a_.Dv; d += kIsNarrow ? kPanel : 4) {
      // Summing a block apart, and only then adding it, keeps a long sum accurate.
      alignas(64) float added[4][kPanel];
      const Matrix to = kIsNarrow ? sums.from(0, d) : sums.from(d, 0), part = v.from(0, d);
      update_tile([](int, int) { return Vec{}; }, kIsNarrow ? weights : part,
                  kIsNarrow ? part : weights, count, {added[0], kPanel});
      MK_UNROLL
      for (int r = 0; r < 4; ++r) {
        MK_UNROLL
        for (int j = 0; j < kPanel; j += kLanes) {
          store(to[r] + j, load(to[r] + j) * (kIsNarrow ? splat(kept[r]) : load(kept + j)) +
                               load(added[r] + j));
        }
      }
    }
  }

  // Adds what was taken out of the values from key `first` on. No weight would make it finite.
  void add_where_seen(int64_t first, const std::vector<MatrixEntry>& taken) {
    for (const auto [key, d, value] : taken) {
      for (int r = 0; r < W; ++r) {
        if (is_seen(a_, b_, tokens_[r], ranges_[r], first + key)) sum_at(r, d) += value;
      }
    }
  }

  bool is_finite() const { return all_finite(sums_, kIsNarrow ? W : a_.Dv); }

  void share(int r, float* to) const {
    for (int64_t d = 0; d < a_.Dv; ++d) to[d] = sum_at(r, d);
    to[a_.Dv] = top_[r];
    to[a_.Dv + 1] = 0;
    for (int i = r; i < kPanel; i += W) to[a_.Dv + 1] += total_[i];
  }

  Range hull{0, 0};

 private:
  float& sum_at(int r, int64_t d) const { return kIsNarrow ? sums_[r][d] : sums_[d][r]; }

  // Turns raw products into weights. `kept` receives the factor for each row's earlier sums. Entry
  // i of a panel belongs to row i % W.
  void weigh(int64_t first, int64_t count, float* scores, float* kept) {
    const int64_t size = round_up(count * W, kPanel);
    const float cap = a_.softcap, scale = cap ? a_.scale / cap : a_.scale;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec scaled = load(scores + i) * scale;
      store(scores + i, cap ? cap * tanh(scaled + load(shifts_ + i % kPanel) / cap) : scaled);
    }
    std::fill(scores + count * W, scores + size, -INFINITY);
    const bool is_cut = first < shared_.first || first + count > shared_.stop;
    for (int64_t i = 0; is_cut && i < count * W; ++i) {
      const Range range = ranges_[i % W];
      if (first + i / W < range.first || first + i / W >= range.stop) scores[i] = -INFINITY;
    }

    for (int r = 0; r < W; ++r) {
      hide_unseen(a_, b_, tokens_[r], first, count, scores + r, W, -INFINITY);
    }

    alignas(64) float top[kPanel];
    for (int j = 0; j < kPanel; j += kLanes) {
      Vec most = load(top_ + j);
      for (int64_t i = j; i < size; i += kPanel)
        most = load(scores + i) > most ? load(scores + i) : most;
      store(top + j, most);
    }
    for (int i = W; i < kPanel; ++i) top[i % W] = std::max(top[i % W], top[i]);
    for (int i = W; i < kPanel; ++i) top[i] = top[i % W];
    for (int j = 0; j < kPanel; j += kLanes) {
      const Vec most = load(top + j), factor = exp(load(top_ + j) - most);
      Vec total{};
      for (int64_t i = j; i < size; i += kPanel) {
        const Vec weight = exp(load(scores + i) - most);
        store(scores + i, weight);
        total += weight;
      }
      store(top_ + j, most);
      store(kept + j, factor);
      store(total_ + j, load(total_ + j) * factor + total);
    }
  }

  const Attention& a_;
  const int64_t b_;
  Rows q_, sums_;
  int64_t tokens_[W] = {};
  Range ranges_[W] = {}, shared_{0, INT32_MAX};
  float top_[kPanel], total_[kPanel] = {}, shifts_[kPanel] = {};
};

// Writes the rows out, or with several splits leaves their shares. non_finite.h explains `again`.
template <int W>
void run_task(const Attention& a, const Rowset& rows, int64_t split, float* shares, bool again) {
  const Rows k(kBlock, a.D), v(kBlock, a.Dv), scratch(1, std::max(a.D, a.Dv + 2));
  std::vector<Band<W>> bands;
  Range all{0, 0};
  for (int64_t first = 0; first < rows.count; first += W) {
    all = all.with(bands.emplace_back(a, rows, first, scratch[0]).hull);
  }
  const Pages keys(a, false, rows.b, rows.h), values(a, true, rows.b, rows.h);
  const int64_t length = round_up(ceil_div(all.stop - all.first, a.splits), kBlock);
  const int64_t start = all.first + split * length,
                stop = std::min<int64_t>(start + length, all.stop);
  for (int64_t first = start; first < stop; first += kBlock) {
    stop_if_asked();
    const int64_t count = std::min<int64_t>(kBlock, stop - first);
    keys.read(first, count, k);
    values.read(first, count, v);
    const auto taken = again ? take_non_finite(v, count, a.Dv) : std::vector<MatrixEntry>();
    for (auto& band : bands) {
      band.absorb(first, count, k, v);
      band.add_where_seen(first, taken);
    }
  }
  for (const auto& band : bands) {
    if (!again && !band.is_finite()) return run_task<W>(a, rows, split, shares, true);
  }
  for (int64_t row = 0; row < rows.count; ++row) {
    bands[row / W].share(row % W, shares ? shares + row * (a.Dv + 2) : scratch[0]);
    if (shares == nullptr) write_row(a, rows, row, scratch[0]);
  }
}

// Adds a row's shares, which lie `step` apart, in order into the first.
void merge(const Attention& a, float* first, int64_t step) {
  float top = kLowest;
  for (int64_t s = 0; s < a.splits; ++s) top = std::max(top, first[s * step + a.Dv]);
  for (int64_t s = 0; s < a.splits; ++s) {
    const float *share = first + s * step, factor = std::exp(share[a.Dv] - top);
    for (int64_t d = 0; d < a.Dv + 2; ++d) first[d] = (s ? first[d] : 0) + factor * share[d];
  }
  first[a.Dv] = top;
}

// A recorded step runs the same call on ever more keys, so only the ranges tell how many there are.
int64_t most_keys(const Attention& a) {
  int64_t most = 0;
  for (int64_t token = 0; token < a.B * a.Tq; ++token) {
    const Range range = range_of(a, token / a.Tq, token % a.Tq);
    most = std::max<int64_t>(most, range.stop - range.first);
  }
  return most;
}

bool run_kernel(Attention a) {
  constexpr int64_t kTasks = 64, kKeysInSplit = 256;
  const int64_t rows_in_all = a.Tq * a.H / a.Hk, sets = a.B * a.Hk * ceil_div(rows_in_all, kTile);
  const int64_t keys = most_keys(a);
  if (a.splits == 0) a.splits = std::max<int64_t>(std::min(kTasks / sets, keys / kKeysInSplit), 1);
  const int64_t step = std::min<int64_t>(rows_in_all, kTile) * (a.Dv + 2);
  const std::unique_ptr<float[]> shares(
      a.splits > 1 ? new (std::nothrow) float[sets * a.splits * step] : nullptr);
  if (a.splits > 1 && !shares) return false;
  const double work = double(a.B) * a.Tq * a.H * a.D * keys;
  const int64_t threads = std::clamp<double>(work / 65536, 1, a.threads);
  a.y.prefer_huge_pages(a.B);
  const bool done = Pool::run(sets * a.splits, threads, [&](int64_t task, int64_t) {
    const Rowset rows(a, task / a.splits);
    const auto run = rows.count <= 3 * kPanel / 4 ? run_task<kNarrow> : run_task<kPanel>;
    run(a, rows, task % a.splits, shares ? shares.get() + task * step : nullptr, false);
  });
  return done && (!shares || Pool::run(sets, threads, [&](int64_t set, int64_t) {
           const Rowset rows(a, set);
           for (int64_t row = 0; row < rows.count; ++row) {
             float* first = shares.get() + set * a.splits * step + row * (a.Dv + 2);
             merge(a, first, step);
             write_row(a, rows, row, first);
           }
         }));
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Attention, mk::run_kernel)
