// Each token's row of a table. `ops/linear/weights.py` describes the codes of a quantized one.
#include "entry.h"
#include "rowwise/rows.h"

namespace mk {

struct Embedding {
  int64_t B, T, V, D, bits, group, threads;  // a dense table has 0 bits
  Tensor x, weight, scales, biases, y;
};

namespace {

void dequantize(const Embedding& a, int64_t token, float* to) {
  uint64_t unread = 0;  // its lowest `held` bits are the next of the row
  int64_t held = 0, word = 0;
  for (int64_t g = 0; g < a.D / a.group; ++g) {
    float scale, bias;
    a.scales.read(token, g, 0, 1, &scale);
    a.biases.read(token, g, 0, 1, &bias);
    for (int64_t i = 0; i < a.group; ++i) {
      if (held < a.bits) {
        unread |= uint64_t{*reinterpret_cast<const uint32_t*>(a.weight.row(token, word++))} << held;
        held += 32;
      }
      *to++ = scale * int32_t(unread & ((1 << a.bits) - 1)) + bias;
      unread >>= a.bits, held -= a.bits;
    }
  }
}

void look_up(const Embedding& a, int64_t token, float* to) {
  if (token < 0) token += a.V;
  if (token < 0 || token >= a.V) {
    std::fill_n(to, a.D, NAN);
  } else if (a.bits == 0) {
    a.weight.along(1).read(token, 0, 0, a.D, to);
  } else {
    dequantize(a, token, to);
  }
}

bool run_kernel(const Embedding& a) {
  return in_runs_of_rows(a.B * a.T, a.D, a.threads, [&](int64_t first, int64_t end) {
    const Buffer<float> row(a.D);
    for (int64_t index = first; index < end; ++index) {
      const int64_t b = index / a.T, t = index % a.T;
      look_up(a, *reinterpret_cast<const int32_t*>(a.x.row(b, t)), row);
      a.y.along(2).write(b, t, 0, a.D, row);
    }
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Embedding, mk::run_kernel)
