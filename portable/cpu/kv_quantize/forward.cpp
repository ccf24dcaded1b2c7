// Rotates new keys, and turns keys and values into a cache's format. A task owns some tokens.
#include <cmath>

#include "entry.h"
#include "formats.h"
#include "pool.h"

namespace mk {

// A format of floats has no scales or biases.
struct Store {
  Tensor data, scales, biases;
};

struct Quantize {
  Tensor k, v;
  int64_t B, T, Hk, D;
  Format format;
  int64_t pairs, interleaved, mixed, threads;
  Tensor turns, centres;
  Store keys, values;
};

namespace {

constexpr int64_t kTokens = 16;  // in a task
constexpr int64_t kMaxGroup = 128;

float rounded(float x) { return float(Bfloat16(x)); }

void rotate(const Quantize& a, const float* cos, const float* sin, float* x) {
  const int64_t step = a.interleaved ? 2 : 1, partner = a.interleaved ? 1 : a.pairs;
  for (int64_t i = 0; i < a.pairs; ++i) {
    const float first = x[i * step], second = x[i * step + partner];
    x[i * step] = first * cos[i] - second * sin[i];
    x[i * step + partner] = first * sin[i] + second * cos[i];
  }
}

// As `mix` in ops/kv_quantize/outliers.py.
void mix(const Quantize& a, float* x) {
  const int64_t group = a.format.group;
  const auto apply_signs = [&](float factor) {
    for (int64_t i = 0; i < a.D; ++i) {
      const unsigned place = i & (group - 1);
      x[i] *= __builtin_parity(place & (place >> 1)) ? -factor : factor;
    }
  };
  apply_signs(1);
  for (int64_t distance = 1; distance < group; distance *= 2) {
    for (int64_t first = 0; first < a.D; first += 2 * distance) {
      for (int64_t i = first; i < first + distance; ++i) {
        const float left = x[i], right = x[i + distance];
        x[i] = left + right;
        x[i + distance] = left - right;
      }
    }
  }
  apply_signs(1 / std::sqrt(float(group)));
}

float integer_code(float x, float scale, float bias, float top) {
  const float value = (x - bias) / (scale > 0 ? scale : 1);
  return value > 0 ? std::min(std::rint(value), top) : 0;
}

// Moves the scale and the bias to the least-squares line through a group's 4-bit codes.
void refit(const float* x, int64_t n, float mean, float& scale, float& bias) {
  float codes[kMaxGroup], middle = 0, rise = 0, run = 0;
  for (int64_t i = 0; i < n; ++i) middle += codes[i] = integer_code(x[i], scale, bias, 15);
  middle /= n;
  for (int64_t i = 0; i < n; ++i) {
    rise += (codes[i] - middle) * (x[i] - mean);
    run += (codes[i] - middle) * (codes[i] - middle);
  }
  if (run > 0) scale = rounded(rise / run);
  bias = rounded(mean - scale * middle);
}

// Replaces a group by its codes. A NaN reaches the bias, and so is never lost.
void quantize(const Format& format, float* x, float& scale, float& bias) {
  const int64_t n = format.group;
  const float top = (1 << format.bits) - 1;
  float low = x[0], high = x[0], total = 0;
  for (int64_t i = 0; i < n; ++i) {
    low = std::min(low, x[i]);
    high = std::max(high, x[i]);
    total += x[i];
  }
  bias = rounded(format.fp8 || total != total ? total / n : low);
  scale = rounded(format.fp8 ? std::max(high - bias, bias - low) / kFp8Max : (high - bias) / top);
  if (format.bits == 4) refit(x, n, total / n, scale, bias);
  for (int64_t i = 0; i < n; ++i) {
    x[i] = format.fp8 ? to_fp8((x[i] - bias) / (scale > 0 ? scale : 1))
                      : integer_code(x[i], scale, bias, top);
  }
}

void write_row(const Quantize& a, const Store& store, int64_t b, int64_t t, int64_t h, float* x) {
  const auto [bits, fp8, group] = a.format;
  if (a.mixed) mix(a, x);
  if (bits == 0) return store.data.write(b, t, h, a.D, x);
  for (int64_t g = 0; g < a.D / group; ++g) {
    float scale, bias;
    quantize(a.format, x + g * group, scale, bias);
    store.scales.from_column(g).write(b, t, h, 1, &scale);
    store.biases.from_column(g).write(b, t, h, 1, &bias);
  }
  uint32_t* words = reinterpret_cast<uint32_t*>(store.data.row(b, t, h));
  std::fill_n(words, a.D * bits / 32, 0);
  for (int64_t i = 0; i < a.D; ++i) words[i * bits >> 5] |= uint32_t(x[i]) << (i * bits & 31);
}

bool run_kernel(const Quantize& a) {
  return Pool::run(ceil_div(a.B * a.T, kTokens), a.threads, [&](int64_t task, int64_t) {
    const Rows rows(3, a.D);
    float *x = rows[0], *cos = rows[1], *sin = rows[2];
    for (int64_t i = task * kTokens; i < std::min((task + 1) * kTokens, a.B * a.T); ++i) {
      const int64_t b = i / a.T, t = i % a.T;
      for (int part = 0; a.pairs && part < 2; ++part)
        a.turns.read(b, t, part, a.pairs, rows[1 + part]);
      for (int64_t h = 0; h < a.Hk; ++h) {
        a.k.read(b, t, h, a.D, x);
        rotate(a, cos, sin, x);
        if (a.centres.data != nullptr) {
          for (int64_t d = 0; d < a.D; ++d) {
            x[d] -= *reinterpret_cast<const float*>(a.centres.row(b, h, d));
          }
        }
        write_row(a, a.keys, b, t, h, x);
        if (a.v.data == nullptr) continue;
        a.v.read(b, t, h, a.D, x);
        write_row(a, a.values, b, t, h, x);
      }
    }
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Quantize, mk::run_kernel)
