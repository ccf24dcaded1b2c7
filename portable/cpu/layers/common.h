// What the kernels of whole layers share. They keep everything between the projections in float32.
#pragma once

#include <cmath>

#include "causal_conv1d/window.h"

namespace mk {

// Entries [first, first + count) of a parameter with one axis.
inline void read_parameter(const Tensor& x, int64_t first, int64_t count, float* to) {
  x.along(0).read(first, 0, 0, count, to);
}

inline float parameter(const Tensor& x, int64_t index) {
  float value;
  read_parameter(x, index, 1, &value);
  return value;
}

inline float softplus(float x) { return softplus(splat(x))[0]; }

// The same tokens from channel `first` on, for an array of [B, T, channels].
inline Tensor from_channel(const Tensor& x, int64_t first) { return x.along(2).from_column(first); }

// The convolution and SiLU of channels [first, first + count) of row b. `to` gets a row for each
// live token, with zeros up to a whole vector.
inline void convolve_slab(const ConvInputs& conv, const Tensor& new_window, int64_t b,
                          int64_t first, int64_t count, Matrix to) {
  Window window(conv, b, first, count);
  for (int64_t t = 0; t < conv.T; ++t) {
    if (!window.live(t)) continue;
    window.convolve(t, to[t]);
    for (int64_t j = 0; j < window.count; j += kLanes) store(to[t] + j, silu(load(to[t] + j)));
    window.inputs.shift();
  }
  window.write_state(new_window);
}

// Multiplies `x` by 1 / sqrt(mean of its squares + eps), and by any weight.
inline void normalise(float* x, int64_t count, float eps, const float* weight = nullptr) {
  const int64_t whole = count / kLanes * kLanes;
  float squares = dot(x, x, whole);
  for (int64_t i = whole; i < count; ++i) squares += x[i] * x[i];
  const float factor = 1 / std::sqrt(squares / count + eps);
  for (int64_t i = 0; i < count; ++i) x[i] *= weight ? factor * weight[i] : factor;
}

// Both have room for whole vectors.
inline void apply_gate(float* y, const float* z, int64_t count, bool is_silu = true) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(y + i, load(y + i) * (is_silu ? silu(load(z + i)) : sigmoid(load(z + i))));
  }
}

// The [rows, width] of one head's state. The first token reads the caller's where it lies.
class HeadState {
 public:
  HeadState(const Tensor& given, const Tensor& result, int64_t b, int64_t h, int64_t rows,
            int64_t width, bool has_tokens)
      : to(reinterpret_cast<float*>(result.row(b, h))),
        from(result.row(b, h)),
        stride(4 * width),
        width_(width) {
    if (given.data == nullptr) {
      std::fill_n(to, rows * width, 0.0f);
    } else if (has_tokens && given.strides[3] == 4) {
      from = given.row(b, h), stride = given.strides[2];
    } else if (given.data != result.data) {
      for (int64_t r = 0; r < rows; ++r) given.read(b, h, r, width, to + r * width);
    }
  }

  void advance() { from = reinterpret_cast<const char*>(to), stride = 4 * width_; }

  float* const to;
  const char* from;
  int64_t stride;  // of the rows at `from`, in bytes

 private:
  const int64_t width_;
};

inline bool has_live_token(const Sequence& sequence) {
  for (int64_t t = 0; t < sequence.stop; ++t) {
    if (sequence.live(t)) return true;
  }
  return false;
}

// Mamba-2's rule for one token and head: state = decay * state + dt * x * B, and y = state @ C.
inline void ssd_step(HeadState& state, int64_t P, int64_t N, float decay, float dt, const float* x,
                     const float* B, const float* C, float* y) {
  for (int64_t p = 0; p < P; ++p) {
    const float *from = reinterpret_cast<const float*>(state.from + p * state.stride),
                drive = dt * x[p];
    float* to = state.to + p * N;
    Vec total{};
    int64_t n = 0;
    for (; n + kLanes <= N; n += kLanes) {
      const Vec next = load(from + n) * decay + drive * load(B + n);
      store(to + n, next);
      total += next * load(C + n);
    }
    y[p] = sum(total);
    for (; n < N; ++n) {
      to[n] = from[n] * decay + drive * B[n];
      y[p] += to[n] * C[n];
    }
  }
  state.advance();
}

}  // namespace mk
