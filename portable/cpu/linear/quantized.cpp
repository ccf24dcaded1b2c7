// The product with a quantized weight. It is compiled once for each width of codes.
#include "entry.h"
#include "linear/coded_dots.h"
#include "linear/coded_form.h"
#include "linear/outliers.h"
#include "linear/plain_form.h"

namespace mk {
namespace {

// A transposed weight has its groups along the outputs, so its numbers are worked out in full.
class Dequantized {
 public:
  explicit Dequantized(const Job& job) : codes_(job) {}

  const Table* rows() const { return nullptr; }

  void column(int64_t k, int64_t first, int64_t count, float* to) const {
    alignas(64) char bytes[kBlock * kBits / 8 + sizeof(Words)];
    alignas(64) float scales[kLanes], biases[kLanes];
    const int64_t group = first >> codes_.group_shift, groups = ceil_div(count, codes_.group);
    __builtin_prefetch(codes_.words.row(k + 16) + first * kBits / 8);
    codes_.copy(k, first, count, bytes);
    codes_.read_scales(k, group, groups, groups, scales);
    codes_.read_biases(k, group, groups, groups, biases);
    for (int64_t i = 0; i < count; i += 32) {
      const int64_t g = i >> codes_.group_shift;
      decode<0>(bytes + i * kBits / 8, scales[g], biases[g], to + i);
    }
    std::fill(to + count, to + kBlock, 0.0f);
  }

 private:
  // The codes from `First` to 32.
  template <int First>
  MK_INLINE static void decode(const char* from, float scale, float bias, float* to) {
    const Words fields = Fields<kBits, First * kBits % 8>::at(from + First * kBits / 8);
    store(to + First,
          __builtin_convertvector(values_of(Ints(fields & kCodeMask)), Vec) * scale + bias);
    if constexpr (First + kLanes < 32) decode<First + kLanes>(from, scale, bias, to);
  }

  const Codes codes_;
};

// For the rare tokens with huge outliers. Each row of the weight is worked out in full.
class DequantizedDots : public Product {
 public:
  using Product::Product;

  int64_t bands() const override { return 1; }

  void pack(int64_t) override {
    for (int64_t i = 0; i < job_.count; ++i) job_.x(i).read(0, 0, job_.a.K, padded_, x_[i]);
  }

  void multiply(int64_t first, int64_t count, int64_t, int64_t) const override {
    const Rows row(1, padded_), outputs(job_.count, kBlock);
    for (int64_t r = 0; r < count; ++r) {
      stop_if_asked();
      for (int64_t done = 0; done < job_.a.K; done += kBlock) {
        weights_.column(first + r, done, std::min(kBlock, job_.a.K - done), row[0] + done);
      }
      for (int64_t i = 0; i < job_.count; ++i) {
        Vec total{};
        for (int64_t k = 0; k < padded_; k += kLanes) total += load(row[0] + k) * load(x_[i] + k);
        outputs[i][r] = sum(total);
      }
    }
    for (int64_t i = 0; i < job_.count; ++i) job_.finish(i, first, count, outputs[i]);
  }

 private:
  const Dequantized weights_{job_};
  const int64_t padded_ = round_up(job_.a.K, kBlock);
  const Rows x_{job_.count, padded_};
};

template <typename Math>
std::unique_ptr<Product> coded(const Job& job) {
  if (job.count <= kFewTokens && job.matrix(job.a.weight).step == 4) {
    return std::make_unique<CodedDots<Math>>(job);
  }
  return std::make_unique<Panels<CodedForm<Math>>>(job);
}

Dtype precision_of(const Linear& a) { return a.rough ? a.x.dtype : a.y.dtype; }

std::unique_ptr<Product> choose(const Job& job) {
  const Linear& a = job.a;
  if (job.care == Care::kDequantized) return std::make_unique<DequantizedDots>(job);
  if (!a.transposed) {
    return job.care == Care::kIntegers ? coded<IntegerMath>(job) : coded<FloatMath>(job);
  }
  // Rounding the weights to bfloat16 adds some error, and saves time only in a large product.
  const bool is_large = job.count > kFewTokens && a.K >= kDepthUnit;
  if (is_large && a.x.dtype == Dtype::kBfloat16 && precision_of(a) == Dtype::kBfloat16) {
    return std::make_unique<Panels<PlainForm<BfloatMath, Dequantized>>>(job);
  }
  return std::make_unique<Panels<PlainForm<FloatMath, Dequantized>>>(job);
}

bool run_kernel(const Linear& a) {
  const int64_t tokens = a.B * a.T;
  std::vector<Care> cares(tokens, Care::kFloats);
  if (!a.transposed) {
    const auto judge = [&](int64_t token, int64_t) {
      const Care care = care_for(token_of(a, token), a.K, a.group, precision_of(a));
      cares[token] = IntegerMath::kInWord == 2 ? care : std::max(care, Care::kFloats);
    };
    if (!Pool::run(tokens, tokens > kFewTokens ? a.threads : 1, judge)) return false;
  }
  return run_products(a, cares, choose);
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Linear, mk::run_kernel)
