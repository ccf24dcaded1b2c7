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

template <typename Math>
std::unique_ptr<Product> coded(const Job& job) {
  if (job.count <= kFewTokens && job.matrix(job.a.weight).step == 4) {
    return std::make_unique<CodedDots<Math>>(job);
  }
  return std::make_unique<Panels<CodedForm<Math>>>(job);
}

std::unique_ptr<Product> choose(const Job& job) {
  const Linear& a = job.a;
  if (!a.transposed) return job.is_exact ? coded<FloatMath>(job) : coded<IntegerMath>(job);
  // Rounding the weights to bfloat16 adds some error, and saves time only in a large product.
  const bool is_large = job.count > kFewTokens && a.K >= kDepthUnit;
  if (is_large && a.x.dtype == Dtype::kBfloat16 && a.y.dtype == Dtype::kBfloat16) {
    return std::make_unique<Panels<PlainForm<BfloatMath, Dequantized>>>(job);
  }
  return std::make_unique<Panels<PlainForm<FloatMath, Dequantized>>>(job);
}

// Activations are rounded to integers only if the result will be rounded to 16 bits too.
bool run_kernel(const Linear& a) {
  const int64_t tokens = a.B * a.T;
  std::vector<char> is_exact(tokens, true);
  if (IntegerMath::kInWord == 2 && !a.transposed && a.y.dtype != Dtype::kFloat32) {
    const auto judge = [&](int64_t token, int64_t) {
      is_exact[token] = has_outliers(token_of(a, token), a.K, a.group, a.y.dtype);
    };
    if (!Pool::run(tokens, tokens > kFewTokens ? a.threads : 1, judge)) return false;
  }
  return run_products(a, is_exact, choose);
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Linear, mk::run_kernel)
