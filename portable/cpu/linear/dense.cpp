// The product with a weight of float32, float16 or bfloat16.
#include "entry.h"
#include "linear/panels.h"

namespace mk {
namespace {

Table weight_of(const Job& job) {
  const Table stored = job.matrix(job.a.weight);
  return job.a.transposed ? stored.turned() : stored;
}

class DenseWeights {
 public:
  explicit DenseWeights(const Job& job) : table_(weight_of(job)) {}

  const Table* rows() const { return table_.step == table_.item_size() ? &table_ : nullptr; }

  void column(int64_t k, int64_t first, int64_t count, float* to) const {
    const Table columns = table_.turned();
    __builtin_prefetch(columns.row(k + 16) + first * columns.step);
    columns.read(k, first, count, kBlock, to);
  }

 private:
  const Table table_;
};

// The product for a few tokens. A vector holds inputs, and each weight is read once, where it lies.
template <typename Element>
class DenseDots : public Product {
 public:
  using Product::Product;

  int64_t bands() const override { return 1; }

  void pack(int64_t) override {
    for (int64_t i = 0; i < job_.count; ++i) job_.x(i).read(0, 0, job_.a.K, x_.stride(), x_[i]);
  }

  void multiply(int64_t first, int64_t count, int64_t, int64_t) const override {
    alignas(64) float outputs[kFewTokens][kBlock];
    in_runs_of_tokens(job_.count, [&](auto tokens, int64_t token) {
      constexpr int M = tokens, R = M * 4 <= kLanes ? 4 : 2;
      for (int64_t turn = 0; turn < ceil_div(count, R); ++turn) {
        dots<M, R>(first, count, turn, token, outputs[token]);
      }
    });
    for (int64_t i = 0; i < job_.count; ++i) job_.finish(i, first, count, outputs[i]);
  }

 private:
  // One turn's R rows of a block, against M tokens.
  template <int M, int R>
  void dots(int64_t first, int64_t count, int64_t turn, int64_t token, float* outputs) const {
    const std::array<int64_t, R> rows = rows_of_turn<R>(turn, count);
    const int64_t ahead = bytes_ahead<R>(turn, count, table_.row_step) / int64_t(sizeof(Element));
    constexpr int64_t kLine = 64 / sizeof(Element);
    const int64_t K = job_.a.K, stride = x_.stride();
    const float* x = x_[token];
    const Element* weights[R];
    for (int r = 0; r < R; ++r) {
      weights[r] = reinterpret_cast<const Element*>(table_.row(first + rows[r]));
    }
    Vec totals[M][R] = {};
    int64_t k = 0;
    for (; k + kLine <= K; k += kLine) {
      MK_UNROLL
      for (int r = 0; r < R; ++r) __builtin_prefetch(weights[r] + k + ahead);
      MK_UNROLL
      for (int i = 0; i < kLine; i += kLanes) {
        Vec columns[R];
        MK_UNROLL
        for (int r = 0; r < R; ++r) columns[r] = in_register(widened(weights[r] + k + i));
        MK_UNROLL
        for (int m = 0; m < M; ++m) {
          const Vec input = in_register(load(x + m * stride + k + i));
          MK_UNROLL
          for (int r = 0; r < R; ++r) totals[m][r] += columns[r] * input;
        }
      }
    }
    for (; k < K; ++k) {
      MK_UNROLL
      for (int i = 0; i < M * R; ++i) {
        totals[i / R][i % R][0] += float(weights[i % R][k]) * x[i / R * stride + k];
      }
    }
    write_sums(totals, rows.data(), outputs);
  }

  const Table table_ = weight_of(job_);
  const Rows x_{job_.count, job_.a.K};
};

std::unique_ptr<Product> choose(const Job& job) {
  const Dtype dtype = job.a.weight.dtype;
  if (job.count <= kFewTokens && DenseWeights(job).rows() != nullptr) {
    if (dtype == Dtype::kBfloat16) return std::make_unique<DenseDots<Bfloat16>>(job);
    if (dtype == Dtype::kFloat16) return std::make_unique<DenseDots<Float16>>(job);
    return std::make_unique<DenseDots<float>>(job);
  }
  if (dtype == Dtype::kBfloat16 && job.a.x.dtype == Dtype::kBfloat16) {
    return std::make_unique<Panels<BfloatMath, DenseWeights>>(job);
  }
  return std::make_unique<Panels<FloatMath, DenseWeights>>(job);
}

bool run_kernel(const Linear& a) { return run_products(a, choose); }

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Linear, mk::run_kernel)
