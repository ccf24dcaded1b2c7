// The causal convolution on a CPU.
#include "entry.h"
#include "causal_conv1d/window.h"

namespace mk {

struct Conv : ConvInputs {
  Tensor y, new_state;  // new_state may be the same memory as state
};

namespace {

void forward(const Conv& a, Window& window) {
  const Rows row(1, window.count);
  float* y = row[0];
  for (int64_t t = window.start; t < window.stop; ++t) {
    if (t % 256 == 0) stop_if_asked();
    if (!window.live(t)) {
      window.write(a.y, window.b, t, window.zeros[0]);
      continue;
    }
    for (const Tensor* x : {&a.x, &a.y}) window.prefetch(*x, t);
    window.convolve(t, y);
    for (int64_t j = 0; a.silu && j < window.count; j += kLanes) store(y + j, silu(load(y + j)));
    window.write(a.y, window.b, t, y);
    window.inputs.shift();
  }
  window.write_state(a.new_state);
}

bool run_kernel(const Conv& a) {
  a.y.prefer_huge_pages(a.rows);
  return run_windows(a, forward);
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Conv, mk::run_kernel)
