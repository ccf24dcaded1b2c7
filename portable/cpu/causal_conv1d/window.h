// What the convolution's forward and backward kernels share. A task owns a slab of channels for the
// whole sequence. `kernels.py` has the schemas of their arguments.
#pragma once

#include "functions.h"
#include "pool.h"
#include "sequence.h"

namespace mk {

struct ConvInputs : Batch {
  int64_t C, K, silu;
  Tensor x, weight, bias, state;
};

// K rows that a shift renames, so that none is copied. Row K - 1 is the newest.
class Ring {
 public:
  Ring(int64_t K, int64_t width) : rows_(K, width), K_(K) {}

  float* operator[](int64_t k) const { return rows_[oldest_ + k - (oldest_ + k < K_ ? 0 : K_)]; }
  void shift() { oldest_ = oldest_ + 1 < K_ ? oldest_ + 1 : 0; }

 private:
  Rows rows_;
  int64_t K_, oldest_ = 0;
};

// Between tokens, the first K - 1 rows of `inputs` are the state.
struct Window : Sequence {
  static constexpr int64_t kSlab = 256;

  Window(const ConvInputs& a, int64_t sequence, int64_t first, int64_t most = kSlab)
      : Sequence(a, sequence), a(a), first(first), count(std::min(most, a.C - first)) {
    read_taps();
    if (a.bias.data) a.bias.along(0).read(first, 0, 0, count, bias[0]);
    for (int64_t k = 0; a.state.data && k < a.K - 1; ++k) read(a.state, sequence, k, inputs[k]);
  }

  void read(const Tensor& from, int64_t row, int64_t t, float* to) const {
    from.along(2).read(row, t, first, count, to);
  }

  void write(const Tensor& to, int64_t row, int64_t t, const float* from) const {
    to.along(2).write(row, t, first, count, from);
  }

  // Tokens lie pages apart, beyond the reach of hardware prefetchers.
  MK_INLINE void prefetch(const Tensor& x, int64_t t) const {
    if (t + 4 < stop) x.prefetch(b, t + 4, first, count);
  }

  // Takes token t, and leaves its output before the activation in `y`.
  void convolve(int64_t t, float* y) const {
    read(a.x, b, t, inputs[a.K - 1]);
    for (int64_t k = 0; k < a.K; ++k) {
      const float *tap = taps[k], *x = inputs[k], *so_far = k ? y : bias[0];
      for (int64_t j = 0, end = count; j < end; j += kLanes) {
        store(y + j, load(so_far + j) + load(tap + j) * load(x + j));
      }
    }
  }

  void write_state(const Tensor& to) const {
    for (int64_t k = 0; k < a.K - 1; ++k) write(to, sequence, k, inputs[k]);
  }

  const ConvInputs& a;
  const int64_t first, count;
  const Rows storage{a.K + 2, count};
  const Matrix taps = storage, bias = storage.from(a.K, 0), zeros = storage.from(a.K + 1, 0);
  Ring inputs{a.K, count};

 private:
  // Reading them one by one would take longer than convolving a token. So the usual four taps, side
  // by side, are read in vectors and then dealt out.
  void read_taps() const {
    constexpr int64_t kTaps = 4, kChannels = 64;
    if (a.K != kTaps || a.weight.strides[0] != kTaps * a.weight.strides[1]) {
      for (int64_t k = 0; k < a.K; ++k) a.weight.along(0).read(first, k, 0, count, taps[k]);
      return;
    }
    for (int64_t done = 0; done < count; done += kChannels) {
      const int64_t channels = std::min(kChannels, count - done);
      alignas(64) float side_by_side[kChannels * kTaps];
      a.weight.along(1).read(first + done, 0, 0, channels * kTaps, side_by_side);
      deal(side_by_side, channels, taps[0] + done, taps[1] + done, taps[2] + done, taps[3] + done);
    }
  }

  static void deal(const float* from, int64_t count, float* __restrict a, float* __restrict b,
                   float* __restrict c, float* __restrict d) {
    for (int64_t j = 0; j < count; ++j, from += 4) {
      a[j] = from[0], b[j] = from[1], c[j] = from[2], d[j] = from[3];
    }
  }
};

template <typename Arguments>
bool run_windows(const Arguments& a, void (*run)(const Arguments&, Window&)) {
  const int64_t slabs = ceil_div(a.C, Window::kSlab), threads = a.useful_threads(2 * a.C * a.K);
  return Pool::run(a.sequences() * slabs, threads, [&](int64_t task, int64_t) {
    Window window(a, task / slabs, task % slabs * Window::kSlab);
    run(a, window);
  });
}

}  // namespace mk
