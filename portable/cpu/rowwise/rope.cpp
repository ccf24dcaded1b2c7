// Rotary position embedding of x, which is [B, H, T, D]. A negative scale gives its gradient.
#include <vector>

#include "entry.h"
#include "rowwise/rows.h"

namespace mk {

struct Rope {
  int64_t B, H, T, D, dims, traditional, offset_by_row, threads;
  double base, scale;
  Tensor x, offset, periods, y;
};

namespace {

constexpr double kPi = 3.141592653589793;

// The whole turns that each pair makes from one position to the next.
std::vector<double> rates_of(const Rope& a) {
  std::vector<double> rates(a.dims / 2);
  const double ratio = std::pow(a.base, 2.0 / a.dims);
  double power = 1;
  for (size_t i = 0; i < rates.size(); ++i, power *= ratio) {
    float period = 0;
    if (a.periods.data) a.periods.read(i, 0, 0, 1, &period);
    rates[i] = a.scale / (2 * kPi * (a.periods.data ? period : power));
  }
  return rates;
}

// From the Taylor series of half the angle, within 1e-9. Unlike the library's, this loop
// vectorises.
void cos_and_sin(double position, const std::vector<double>& rates, float* __restrict cos,
                 float* __restrict sin) {
  constexpr double kRounder = 0x1.8p52;  // adding it rounds to a whole number
  for (size_t i = 0; i < rates.size(); ++i) {
    const double turns = position * rates[i], half = kPi * (turns - (turns + kRounder - kRounder));
    const double square = half * half;
    double c = 1, s = 1;
    MK_UNROLL
    for (int n = 14; n > 0; n -= 2) {
      c = 1 - c * (square * (1.0 / (n * (n - 1))));
      s = 1 - s * (square * (1.0 / (n * (n + 1))));
    }
    s *= half;
    cos[i] = 1 - 2 * s * s, sin[i] = 2 * s * c;
  }
}

void turn(float* __restrict first, float* __restrict second, int64_t step, int64_t pairs,
          const float* cos, const float* sin) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float u = first[i * step], v = second[i * step];
    first[i * step] = u * cos[i] - v * sin[i];
    second[i * step] = u * sin[i] + v * cos[i];
  }
}

bool run_kernel(const Rope& a) {
  const std::vector<double> rates = rates_of(a);
  const int64_t pairs = a.dims / 2;
  return in_runs_of_rows(a.B * a.T, a.H * a.D, a.threads, [&](int64_t first, int64_t end) {
    const Rows scratch(3, a.D);
    float *x = scratch[0], *cos = scratch[1], *sin = scratch[2];
    for (int64_t token = first; token < end; ++token) {
      const int64_t b = token / a.T, t = token % a.T;
      const auto* offset = reinterpret_cast<const int32_t*>(a.offset.row(a.offset_by_row * b, 0));
      cos_and_sin(*offset + t, rates, cos, sin);
      for (int64_t h = 0; h < a.H; ++h) {
        a.x.read(b, h, t, a.D, x);
        a.traditional ? turn(x, x + 1, 2, pairs, cos, sin) : turn(x, x + pairs, 1, pairs, cos, sin);
        a.y.write(b, h, t, a.D, x);
      }
    }
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Rope, mk::run_kernel)
