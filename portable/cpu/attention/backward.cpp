// Attention's gradients on a CPU. With P the weights, recomputed from the log-sum-exp:
//
//   dS = P * (dy V^T + d_lse - sum(dy * y)) * slope
//   dq = dS K      dk = dS^T q      dv = P^T dy
//
// A row is a query token and one of a key head's query heads. A task has either a tile of rows,
// for dq, or a block of keys, for dk and dv. So no two tasks add to the same place, and results
// repeat exactly.
#include "attention/non_finite.h"
#include "attention/scores.h"
#include "entry.h"
#include "pool.h"
#include "products.h"

namespace mk {

// y and lse are inputs here, and y is float32.
struct AttentionBackward : Attention {
  Tensor dy, d_lse;
  Tensor dq, dk, dv;
};

namespace {

constexpr int kRows = 48, kKeys = 96;  // multiples of every tile size in products.h

// A tile of rows and a block of keys, of one batch row and key head.
class Pair {
 public:
  Pair(const AttentionBackward& a, int64_t head) : a_(a), b_(head / a.Hk), h_(head % a.Hk) {}

  int64_t rows_in_all() const { return a_.Tq * group_; }

  // Moves to the tile that starts at this row, and gives the keys that any of its rows sees.
  Range locate_rows(int64_t first) {
    first_row_ = first;
    rows = std::min<int64_t>(kRows, rows_in_all() - first);
    Range hull{0, 0};
    for (int64_t r = 0; r < rows; ++r) hull = hull.with(ranges_[r] = range_of(a_, b_, token(r)));
    return hull;
  }

  void read_rows() {
    for (int64_t r = 0; r < rows; ++r) {
      a_.q.read(b_, token(r), head(r), a_.D, q[r]);
      a_.dy.read(b_, token(r), head(r), a_.Dv, dy[r]);
      a_.y.read(b_, token(r), head(r), a_.Dv, y_[0]);
      a_.lse.read(b_, token(r), head(r), 1, &lse_[r]);
      a_.d_lse.read(b_, token(r), head(r), 1, &shift_[r]);
      shift_[r] -= dot(dy[r], y_[0], y_.stride());
    }
  }

  void read_keys(int64_t first, int64_t stop) {
    first_key_ = first;
    keys = std::min<int64_t>(kKeys, stop - first);
    Pages(a_, false, b_, h_).read(first, keys, k);
    Pages(a_, true, b_, h_).read(first, keys, v_);
  }

  // Fills `weights` and `d_scores`, with zeros where a row does not see a key.
  void weigh() {
    stop_if_asked();
    multiply_transposed(q, rows, k, keys, q.stride(), weights);
    multiply_transposed(dy, rows, v_, keys, dy.stride(), d_scores);
    const float cap = a_.softcap, scale = a_.scale;
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t j = 0; j < keys; j += kLanes) {
        Vec score = load(weights[r] + j) * scale, slope = splat(scale);
        if (cap) {
          const Vec squashed = tanh(score / cap);
          score = cap * squashed;
          slope *= 1.0f - squashed * squashed;
        }
        const Vec weight = exp(at_most(score - lse_[r], 0.0f));
        store(weights[r] + j, weight);
        store(d_scores[r] + j, weight * (load(d_scores[r] + j) + shift_[r]) * slope);
      }
      const int64_t first = std::clamp<int64_t>(ranges_[r].first - first_key_, 0, keys);
      const int64_t stop = std::clamp<int64_t>(ranges_[r].stop - first_key_, first, keys);
      for (float* row : {weights[r], d_scores[r]}) {
        hide_unseen(a_, b_, token(r), first_key_, keys, row, 1, 0.0f);
        std::fill(row, row + first, 0.0f);
        std::fill(row + stop, row + kKeys, 0.0f);
      }
    }
  }

  // Whether row r of the tile sees key j of the block.
  bool sees(int64_t r, int64_t j) const {
    return is_seen(a_, b_, token(r), ranges_[r], first_key_ + j);
  }

  void write_rows(const Tensor& to, const Rows& from) const {
    for (int64_t r = 0; r < rows; ++r) to.write(b_, token(r), head(r), a_.D, from[r]);
  }

  void write_keys(const Tensor& to, const Rows& from, int64_t width) const {
    for (int64_t j = 0; j < keys; ++j) to.write(b_, first_key_ + j, h_, width, from[j]);
  }

 private:
  int64_t token(int64_t r) const { return (first_row_ + r) / group_; }
  int64_t head(int64_t r) const { return h_ * group_ + (first_row_ + r) % group_; }

  const AttentionBackward& a_;
  const int64_t b_, h_, group_ = a_.H / a_.Hk;
  const Rows v_{kKeys, a_.Dv}, y_{1, a_.Dv};
  int64_t first_row_ = 0, first_key_ = 0;
  Range ranges_[kRows];
  float lse_[kRows], shift_[kRows];

 public:
  int64_t rows = 0, keys = 0;
  const Rows q{kRows, a_.D}, dy{kRows, a_.Dv}, k{kKeys, a_.D};
  const Rows weights{kRows, kKeys}, d_scores{kRows, kKeys};
};

// to[keys][width] += by_key[rows][keys]^T @ by_row[rows][width]
// Summing a block apart, and only then adding it, keeps a long sum accurate.
void add_transposed(const Pair& pair, const Rows& by_key, const Rows& by_row, const Rows& to) {
  for (int64_t j = 0; j < pair.keys; j += 6) {
    for (int64_t d = 0; d < to.stride(); d += kPanel) {
      Tile<6> tile;
      tile.add_transposed(by_key.from(0, j), by_row.from(0, d), pair.rows);
      tile.add_to(to.from(j, d));
    }
  }
}

// Takes what is not finite out of the keys, and adds it to the dq of the rows that see it.
void move_non_finite_keys(const Pair& pair, int64_t width, const Rows& dq) {
  for (const auto [j, d, value] : take_non_finite(pair.k, pair.keys, width)) {
    for (int64_t r = 0; r < pair.rows; ++r) {
      if (pair.sees(r, j)) dq[r][d] += pair.d_scores[r][j] * value;
    }
  }
}

// The same for an operand of `add_transposed`, and the keys that each of its rows sees.
void move_non_finite_rows(const Pair& pair, const Rows& by_key, const Rows& by_row, int64_t width,
                          const Rows& to) {
  for (const auto [r, d, value] : take_non_finite(by_row, pair.rows, width)) {
    for (int64_t j = 0; j < pair.keys; ++j) {
      if (pair.sees(r, j)) to[j][d] += by_key[r][j] * value;
    }
  }
}

// non_finite.h explains `again`, here and below.
void for_queries(const AttentionBackward& a, int64_t head, int64_t first_row, bool again = false) {
  Pair pair(a, head);
  const Rows dq(kRows, a.D);
  const Range seen = pair.locate_rows(first_row);
  pair.read_rows();
  for (int64_t first = seen.first; first < seen.stop; first += kKeys) {
    pair.read_keys(first, seen.stop);
    pair.weigh();
    if (again) move_non_finite_keys(pair, a.D, dq);
    for (int64_t d = 0; d < dq.stride(); d += kPanel) {
      for (int64_t r = 0; r < pair.rows; r += 6) {
        Tile<6> tile;
        tile.add(pair.d_scores.from(r, 0), pair.k.from(0, d), pair.keys);
        tile.add_to(dq.from(r, d));
      }
    }
  }
  if (!again && !all_finite(dq, pair.rows, a.D)) return for_queries(a, head, first_row, true);
  pair.write_rows(a.dq, dq);
}

void for_keys(const AttentionBackward& a, int64_t head, int64_t first_key, int64_t stop,
              bool again = false) {
  Pair pair(a, head);
  const Rows dk(kKeys, a.D), dv(kKeys, a.Dv);
  pair.read_keys(first_key, stop);
  for (int64_t first = 0; first < pair.rows_in_all(); first += kRows) {
    const Range seen = pair.locate_rows(first);
    if (seen.empty() || seen.stop <= first_key || seen.first >= first_key + pair.keys) continue;
    pair.read_rows();
    pair.weigh();
    if (again) {
      move_non_finite_rows(pair, pair.d_scores, pair.q, a.D, dk);
      move_non_finite_rows(pair, pair.weights, pair.dy, a.Dv, dv);
    }
    add_transposed(pair, pair.d_scores, pair.q, dk);
    add_transposed(pair, pair.weights, pair.dy, dv);
  }
  const bool is_finite = all_finite(dk, pair.keys, a.D) && all_finite(dv, pair.keys, a.Dv);
  if (!again && !is_finite) return for_keys(a, head, first_key, stop, true);
  pair.write_keys(a.dk, dk, a.D);
  pair.write_keys(a.dv, dv, a.Dv);
}

bool run_kernel(const AttentionBackward& a) {
  const int64_t heads = a.B * a.Hk, tiles = ceil_div(a.Tq * a.H / a.Hk, kRows);
  // Smaller blocks read the rows more often, and give the same results.
  const int64_t size =
      std::clamp<int64_t>(heads * a.positions / (2 * a.threads) / 16 * 16, 16, kKeys);
  const int64_t blocks = ceil_div(a.positions, size);
  return Pool::run(heads * (blocks + tiles), a.threads, [&](int64_t task, int64_t) {
    // Under a causal mask the first keys and the last rows have the most work, so they come first.
    const int64_t head = task / (blocks + tiles), i = task % (blocks + tiles);
    if (i < blocks) return for_keys(a, head, i * size, std::min((i + 1) * size, a.positions));
    for_queries(a, head, (blocks + tiles - 1 - i) * kRows);
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::AttentionBackward, mk::run_kernel)
