// Shares a product with float weights among threads. A task is a block of outputs, for some of one
// job's tokens.
#pragma once

#include <array>

#include "linear/operands.h"
#include "pool.h"

namespace mk {

constexpr int64_t kBlock = 64;  // the outputs of a task
// Up to so many tokens are multiplied along the weight's rows, four at a time. More fill the lanes.
constexpr int64_t kFewTokens = kLanes > 8 ? 20 : 8;

// A way to multiply. It first puts x into its own form, in bands of tokens.
class Product {
 public:
  explicit Product(const Job& job) : job_(job) {}
  virtual ~Product() = default;
  virtual int64_t bands() const = 0;
  virtual void pack(int64_t band) = 0;
  // Writes outputs [first, first + count) for the tokens of bands [band, end).
  virtual void multiply(int64_t first, int64_t count, int64_t band, int64_t end) const = 0;

 protected:
  const Job job_;
};

using Choose = std::unique_ptr<Product> (*)(const Job&);

inline bool run_products(const Linear& a, Choose choose) {
  constexpr int64_t kMostBands = 16;  // so that a task's sums stay in its cache
  struct Share {
    Product* product;
    int64_t band, end;
  };
  std::vector<int64_t> order;
  std::vector<std::unique_ptr<Product>> products;
  for (const Job& job : jobs_of(a, order)) products.push_back(choose(job));
  if (products.empty() || order.empty()) return true;

  const int64_t tokens = a.B * a.T;
  const int64_t threads = threads_for(double(tokens) * a.N * a.K, a.threads);
  // The blocks of a few tokens are cut so that each thread gets as many.
  const bool is_even = tokens <= kFewTokens && !a.transposed;
  const int64_t unit = is_even ? 4 : kBlock, units = ceil_div(a.N, unit);
  const int64_t blocks = std::min(units, round_up(ceil_div(a.N, kBlock), threads));
  // With few blocks, the tokens are cut up too, so that no thread is left without work.
  const int64_t cuts = ceil_div(4 * threads, blocks * products.size());
  std::vector<Share> bands, shares;
  for (const auto& product : products) {
    const int64_t count = product->bands();
    const int64_t each = ceil_div(count, std::max(cuts, ceil_div(count, kMostBands)));
    for (int64_t band = 0; band < count; ++band) {
      bands.push_back({product.get(), band, band + 1});
      if (band % each == 0) shares.push_back({product.get(), band, std::min(band + each, count)});
    }
  }

  a.y.prefer_huge_pages(a.B);
  const auto pack = [&](int64_t i, int64_t) { bands[i].product->pack(bands[i].band); };
  const auto multiply = [&](int64_t i, int64_t) {
    const Share& share = shares[i / blocks];
    const int64_t first = i % blocks * units / blocks * unit;
    const int64_t end = std::min((i % blocks + 1) * units / blocks * unit, a.N);
    share.product->multiply(first, end - first, share.band, share.end);
  };
  return Pool::run(bands.size(), tokens > kFewTokens ? threads : 1, pack) &&
         Pool::run(shares.size() * blocks, threads, multiply);
}

// A block of `count` rows is read R rows at a time. Those lie far apart, because memory gives a
// core half as much again from four streams as from one. Rows past the last repeat it.
template <int R>
MK_INLINE inline std::array<int64_t, R> rows_of_turn(int64_t turn, int64_t count) {
  std::array<int64_t, R> rows;
  MK_UNROLL
  for (int r = 0; r < R; ++r) rows[r] = std::min(turn + r * ceil_div(count, R), count - 1);
  return rows;
}

// The bytes from a row of this turn to the one that is prefetched meanwhile. That is a later row of
// the same stream, which goes on in the next block.
template <int R>
MK_INLINE inline int64_t bytes_ahead(int64_t turn, int64_t count, int64_t row_step) {
  constexpr int64_t kLeastBytes = 512;
  const int64_t turns = ceil_div(count, R), later = row_step < kLeastBytes ? 2 : 1;
  return (turn + later < turns ? later : later - turns + count) * row_step;
}

// The sum of each vector, for M tokens and these R rows of a block.
template <int M, int R>
MK_INLINE inline void write_sums(const Vec (&totals)[M][R], const int64_t* rows, float* outputs) {
  MK_UNROLL
  for (int first = 0; first < M * R; first += 4) {
    Vec four[4];
    MK_UNROLL
    for (int i = first; i < first + 4; ++i) four[i - first] = totals[i / R % M][i % R];
    const Quad found = sums(four);
    MK_UNROLL
    for (int i = first; i < first + 4; ++i) {
      if (i < M * R) outputs[i / R * kBlock + rows[i % R]] = found[i - first];
    }
  }
}

}  // namespace mk
