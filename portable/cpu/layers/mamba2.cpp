// A few tokens of a Mamba-2 layer. Heads share B and C, and a norm spans heads, so the threads meet
// twice: after the convolution, and after the recurrence.
#include "entry.h"
#include "layers/common.h"

namespace mk {

struct Mamba2Layer : Batch {
  int64_t H, P, G, N, K, norm_groups, gate_last;
  double dt_min, dt_max, eps;
  Tensor projected, weight, bias, A_log, D, dt_bias, norm_weight, window, state;
  Tensor y, new_window, new_state;
};

namespace {

class Layer {
 public:
  explicit Layer(const Mamba2Layer& a) : a_(a) {}

  bool run() const {
    const int64_t threads = a_.useful_threads(inner_ * a_.N);
    const auto each = [&](int64_t count, void (Layer::*work)(int64_t, int64_t) const) {
      return Pool::run(a_.rows * count, threads,
                       [&](int64_t task, int64_t) { (this->*work)(task / count, task % count); });
    };
    return each(ceil_div(channels_, Window::kSlab), &Layer::convolve) &&
           each(a_.H, &Layer::run_head) && each(a_.T, &Layer::finish);
  }

 private:
  void convolve(int64_t b, int64_t slab) const {
    const ConvInputs conv{a_,        channels_, a_.K,     true, from_channel(a_.projected, inner_),
                          a_.weight, a_.bias,   a_.window};
    const int64_t first = slab * Window::kSlab;
    convolve_slab(conv, a_.new_window, b, first, Window::kSlab, convolved_.from(b * a_.T, first));
  }

  void run_head(int64_t b, int64_t h) const {
    const Sequence sequence(a_, b);
    HeadState state(a_.state, a_.new_state, b, h, a_.P, a_.N, has_live_token(sequence));
    const float rate = std::exp(parameter(a_.A_log, h)), skip = parameter(a_.D, h);
    for (int64_t t = 0; t < a_.T; ++t) {
      if (!sequence.live(t)) continue;
      float dt;
      a_.projected.read(b, t, inner_ + channels_ + h, 1, &dt);
      dt = std::clamp<float>(softplus(dt + parameter(a_.dt_bias, h)), a_.dt_min, a_.dt_max);
      const float *token = convolved_[b * a_.T + t], *x = token + h * a_.P;
      const float *B = token + inner_ + h / (a_.H / a_.G) * a_.N, *C = B + a_.G * a_.N;
      float* y = outputs_[b * a_.T + t] + h * a_.P;
      ssd_step(state, a_.P, a_.N, std::exp(-rate * dt), dt, x, B, C, y);
      for (int64_t p = 0; p < a_.P; ++p) y[p] += skip * x[p];
    }
  }

  // The gate and the norm.
  void finish(int64_t b, int64_t t) const {
    float* y = outputs_[b * a_.T + t];
    if (Sequence(a_, b).live(t)) {
      const Rows z(1, inner_), weight(1, inner_);
      a_.projected.along(2).read(b, t, 0, inner_, z[0]);
      if (!a_.gate_last) apply_gate(y, z[0], inner_);
      if (a_.norm_weight.data != nullptr) {
        read_parameter(a_.norm_weight, 0, inner_, weight[0]);
        const int64_t size = inner_ / a_.norm_groups;
        for (int64_t i = 0; i < inner_; i += size) normalise(y + i, size, a_.eps, weight[0] + i);
      }
      if (a_.gate_last) apply_gate(y, z[0], inner_);
    }
    a_.y.along(2).write(b, t, 0, inner_, y);
  }

  const Mamba2Layer& a_;
  const int64_t inner_ = a_.H * a_.P, channels_ = inner_ + 2 * a_.G * a_.N;
  const Rows convolved_{a_.rows * a_.T, channels_}, outputs_{a_.rows * a_.T, inner_};
};

bool run_kernel(const Mamba2Layer& a) { return Layer(a).run(); }

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Mamba2Layer, mk::run_kernel)
