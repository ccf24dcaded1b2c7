// The causal convolution's gradients on a CPU, in one pass forwards: each input in the window
// gathers its gradient, which is written out as the input leaves.
#include "entry.h"
#include "causal_conv1d/window.h"

namespace mk {

struct ConvBackward : ConvInputs {
  Tensor dy, d_new_state;
  Tensor dx, d_taps, d_state;  // d_taps is [sequences, K + 1, C], with the bias last
};

namespace {

[[gnu::noinline]] void backward(const ConvBackward& a, Window& window) {
  const int64_t K = a.K, count = window.count, b = window.b;
  const Rows rows(2, count), d_taps(K + 1, count);
  float *y = rows[0], *g = rows[1];
  Ring pending(K, count);

  int64_t left = 0, oldest = window.start;  // inputs that have left, and the next token to do so
  const auto leave = [&] {
    if (left < K - 1) {
      window.write(a.d_state, window.sequence, left++, pending[0]);
    } else {
      while (!window.live(oldest)) ++oldest;
      window.write(a.dx, b, oldest++, pending[0]);
    }
    std::fill_n(pending[0], count, 0.0f);
    pending.shift();
  };
  const auto add = [=](float* to, const float* x, const float* factor) {
    for (int64_t j = 0; j < count; j += kLanes)
      store(to + j, load(to + j) + load(x + j) * load(factor + j));
  };

  for (int64_t t = window.start; t < window.stop; ++t) {
    if (t % 256 == 0) stop_if_asked();
    if (!window.live(t)) {
      window.write(a.dx, b, t, window.zeros[0]);
      continue;
    }
    for (const Tensor* x : {&a.x, &a.dy, &a.dx}) window.prefetch(*x, t);
    window.convolve(t, y);
    window.read(a.dy, b, t, g);
    for (int64_t j = 0; j < count; j += kLanes) {
      if (a.silu) store(g + j, load(g + j) * silu_slope(load(y + j)));
      store(d_taps[K] + j, load(d_taps[K] + j) + load(g + j));
    }
    for (int64_t k = 0; k < K; ++k) {
      add(d_taps[k], g, window.inputs[k]);
      add(pending[k], g, window.taps[k]);
    }
    window.inputs.shift();
    leave();
  }
  for (int64_t k = 0; k < K - 1; ++k) {
    window.read(a.d_new_state, window.sequence, k, g);
    for (int64_t j = 0; j < count; ++j) pending[0][j] += g[j];
    leave();
  }
  for (int64_t k = 0; k <= K; ++k) window.write(a.d_taps, window.sequence, k, d_taps[k]);
}

bool run_kernel(const ConvBackward& a) {
  a.dx.prefer_huge_pages(a.rows);
  // Channels are independent, so slabs narrow until each thread has one, down to a cache line.
  const int64_t threads = a.useful_threads(8 * a.C * a.K);
  const int64_t width =
      std::clamp<int64_t>(a.sequences() * a.C / threads / 32 * 32, 32, Window::kSlab);
  const int64_t slabs = ceil_div(a.C, width);
  return Pool::run(a.sequences() * slabs, threads, [&](int64_t task, int64_t) {
    Window window(a, task / slabs, task % slabs * width, width);
    backward(a, window);
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::ConvBackward, mk::run_kernel)
