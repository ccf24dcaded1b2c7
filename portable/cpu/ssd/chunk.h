// What SSD's forward and backward kernels share: the state-free part of a chunk. D(s,t) is the
// decay after token s through token t. Decays are only ever multiplied, so none can overflow.
#pragma once

#include "mamba/arguments.h"
#include "products.h"

namespace mk {

constexpr int kChunk = 24;
constexpr int kSpan = round_up(kChunk, kPanel);  // a row with one entry for each token

inline float scalar_at(const Tensor& x, int64_t a, int64_t b = 0, int64_t c = 0) {
  float value = 0.0f;
  if (x.data) x.read(a, b, c, 1, &value);
  return value;
}

// Up to kChunk unmasked tokens, and all about them that the heads of a group have in common.
class Chunk {
 public:
  Chunk(const MambaInputs& a, const Slab& slab, int capacity = kChunk)
      : a_(a), slab_(slab), capacity_(capacity), B(capacity, a.N), C(capacity, a.N) {}

  // Takes tokens from t on, and returns where the next chunk starts.
  int64_t take(int64_t t) {
    stop_if_asked();
    for (count = 0; count < capacity_ && t < slab_.stop; ++t) {
      if (!slab_.live(t)) continue;
      a_.B.read(slab_.b, t, slab_.B_group, a_.N, B[count]);
      a_.C.read(slab_.b, t, slab_.C_group, a_.N, C[count]);
      tokens[count++] = t;
    }
    return t;
  }

  void score() {
    for (int t = 0; t < count; t += 3) {
      multiply_transposed(C.from(t, 0), 3, B, t + 3, B.stride(), {scores[t], kSpan});
    }
  }

  // Rows of x, or of an array like it, for one head.
  void read(const Tensor& from, int64_t h, Matrix to) const {
    for (int t = 0; t < count; ++t) from.read(slab_.b, tokens[t], h, a_.P, to[t]);
  }

  void write(const Tensor& to, int64_t h, Matrix from) const {
    for (int t = 0; t < count; ++t) to.write(slab_.b, tokens[t], h, a_.P, from[t]);
  }

 private:
  const MambaInputs& a_;
  const Slab& slab_;
  int capacity_;

 public:
  const Rows B, C;
  int count = 0;
  int64_t tokens[kChunk];
  alignas(64) float scores[kChunk][kSpan] = {};  // C_t . B_s for s <= t
};

// One head's time steps and decays over a chunk. Tokens past its end change nothing.
struct Decays {
  void take(const MambaInputs& a, const Slab& slab, const Chunk& chunk, int64_t h) {
    const float bias = scalar_at(a.dt_bias, h), A = scalar_at(a.A, h);
    for (int t = 0; t < chunk.count; ++t)
      raw_dt[t] = scalar_at(a.dt, slab.b, chunk.tokens[t], h) + bias;
    for (int t = 0; t < chunk.count; t += kLanes) {
      const Vec step = a.time_step(load(raw_dt + t));
      store(dt + t, step);
      store(gate + t, exp(step * A));
    }
    std::fill(dt + chunk.count, dt + kSpan, 0.0f);
    std::fill(gate + chunk.count, gate + kSpan, 1.0f);
    whole = 1.0f;
    for (int t = 0; t < kChunk; ++t) before[t] = whole *= gate[t];
  }

  // Calls row(t, s, D(s..,t) weight[s..]) for vectors of tokens s, with zeros where s > t. The
  // last row is left in `after`.
  template <typename Row>
  void between(const float* weight, Row row) {
    Vec lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    for (int s = 0; s < kChunk; s += kLanes) {
      Vec since{};
      for (int t = s; t < kChunk; ++t) {
        since = lane == float(t - s) ? load(weight + s) : since * gate[t];
        row(t, s, since);
      }
      store(after + s, since);
    }
  }

  alignas(64) float raw_dt[kSpan] = {}, dt[kSpan], gate[kSpan];
  float before[kSpan];  // D(0,t)
  float after[kSpan];   // D(s,end), weighted
  float whole;
};

inline void read_skip(const MambaInputs& a, int64_t h, float* to) {
  // A D of one axis has a stride of 0 along P.
  if (a.D.data) a.D.along(1).read(h, 0, 0, a.P, to);
}

inline void zero_masked(const MambaInputs& a, const Slab& slab, const Tensor& x, int64_t first,
                        int64_t bytes) {
  for (int64_t t = slab.start; x.data && a.mask.data && t < slab.stop; ++t) {
    if (!slab.live(t)) std::memset(x.row(slab.b, t, first), 0, bytes);
  }
}

}  // namespace mk
