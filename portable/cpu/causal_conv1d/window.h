// What the convolution's forward and backward kernels share. A task owns a slab of channels for the
// whole sequence. `kernels.py` has the schemas of their arguments.
#pragma once

#include <vector>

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
  Ring(int64_t K, int64_t width) : storage_(K, width), rows_(K) {
    for (int64_t k = 0; k < K; ++k) rows_[k] = storage_[k];
  }

  float* operator[](int64_t k) const { return rows_[k]; }
  void shift() { std::rotate(rows_.begin(), rows_.begin() + 1, rows_.end()); }

 private:
  Rows storage_;
  std::vector<float*> rows_;
};

// Between tokens, the first K - 1 rows of `inputs` are the state.
struct Window : Sequence {
  static constexpr int64_t kSlab = 256;

  Window(const ConvInputs& a, int64_t sequence, int64_t first, int64_t most = kSlab)
      : Sequence(a, sequence), a(a), first(first), count(std::min(most, a.C - first)) {
    for (int64_t k = 0; k < a.K; ++k) a.weight.along(0).read(first, k, 0, count, taps[k]);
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
  const Rows taps{a.K, count}, bias{1, count}, zeros{1, count};
  Ring inputs{a.K, count};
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
