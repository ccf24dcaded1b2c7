// Shares a product among threads. A task is a block of outputs, for some of one job's tokens.
#pragma once

#include "linear/operands.h"
#include "pool.h"

namespace mk {

constexpr int64_t kBlock = Job::kMostOutputs;
// Up to so many tokens are multiplied along the weight's rows, four at a time. More fill the lanes.
constexpr int64_t kFewTokens = kLanes > 8 ? 20 : 8;

// Asks for the weights that follow those being read, so that they have come before they are needed.
// A lone token reads them only once, and they are kept from pushing all else out of the caches.
template <int Tokens>
MK_INLINE inline void prefetch_weights(const void* being_read, int64_t least_ahead) {
  constexpr int64_t kAhead = 8192;
  const char* wanted = static_cast<const char*>(being_read) + std::max(kAhead, least_ahead);
  __builtin_prefetch(wanted, 0, Tokens == 1 ? 0 : 3);
}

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

inline bool run_products(const Linear& a, const std::vector<Care>& cares, Choose choose) {
  constexpr int64_t kMostBands = 16;  // so that a task's sums stay in its cache
  struct Share {
    Product* product;
    int64_t band, end;
  };
  std::vector<int64_t> order;
  std::vector<std::unique_ptr<Product>> products;
  for (const Job& job : jobs_of(a, cares, order)) products.push_back(choose(job));
  if (products.empty()) return true;

  const int64_t blocks = ceil_div(a.N, kBlock), tokens = a.B * a.T;
  const int64_t threads = std::clamp<double>(double(tokens) * a.N * a.K / 32768, 1, a.threads);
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
    const int64_t first = i % blocks * kBlock;
    share.product->multiply(first, std::min(kBlock, a.N - first), share.band, share.end);
  };
  return Pool::run(bands.size(), tokens > kFewTokens ? threads : 1, pack) &&
         Pool::run(shares.size() * blocks, threads, multiply);
}

// The sum of each vector, for M tokens and R outputs of a block.
template <int M, int R>
MK_INLINE inline void write_sums(const Vec (&totals)[M][R], float* outputs) {
  MK_UNROLL
  for (int first = 0; first < M * R; first += 4) {
    Vec four[4];
    MK_UNROLL
    for (int i = first; i < first + 4; ++i) four[i - first] = totals[i / R % M][i % R];
    const Quad found = sums(four);
    MK_UNROLL
    for (int i = first; i < first + 4; ++i) {
      if (i < M * R) outputs[i / R * kBlock + i % R] = found[i - first];
    }
  }
}

// Calls `visit` with each run of 4, 2 or 1 tokens: its length as a type, and its first token.
template <typename Visit>
MK_INLINE inline void in_runs_of_tokens(int64_t count, Visit visit) {
  int64_t first = 0;
  for (; first + 3 <= count; first += 4) visit(std::integral_constant<int, 4>(), first);
  if (count - first == 2) visit(std::integral_constant<int, 2>(), first);
  if (count - first == 1) visit(std::integral_constant<int, 1>(), first);
}

}  // namespace mk
