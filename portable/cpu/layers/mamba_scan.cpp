// A few tokens of the second half of a Mamba layer. A task owns a head, or a slab of channels.
#include "entry.h"
#include "layers/common.h"

namespace mk {

struct MambaScan : Batch {
  int64_t channels, N, heads, first_of_B, has_norms;
  double eps, dt_min, dt_max;
  Tensor x, xz, dt, projected, A_log, D, dt_bias, B_weight, C_weight, state, y, new_state;
};

namespace {

constexpr int64_t kSlab = 256;

class Task {
 public:
  Task(const MambaScan& a, int64_t b, int64_t index, int64_t width)
      : a_(a),
        sequence_(a, b),
        b_(b),
        index_(index),
        first_(index * width),
        count_(std::min(width, a.channels - first_)) {}

  void run() {
    for (int64_t t = 0; t < a_.T; ++t) {
      if (sequence_.live(t)) read_token(t);
    }
    a_.heads ? run_head() : run_channels();
    const int64_t first_of_z = a_.heads ? 2 * first_ : a_.channels + first_;
    for (int64_t t = 0; t < a_.T; ++t) {
      if (sequence_.live(t)) {
        a_.xz.along(2).read(b_, t, first_of_z, count_, x_[t]);
        apply_gate(y_[t], x_[t], count_);
      }
      a_.y.along(2).write(b_, t, first_, count_, y_[t]);
    }
  }

 private:
  void read_token(int64_t t) const {
    a_.x.along(2).read(b_, t, first_, count_, x_[t]);
    read_normed(t, a_.first_of_B, a_.B_weight, B_[t]);
    read_normed(t, a_.first_of_B + a_.N, a_.C_weight, C_[t]);
    const int64_t first = a_.heads ? index_ : first_, count = a_.heads ? 1 : count_;
    const Rows bias(1, count);
    if (a_.dt_bias.data) read_parameter(a_.dt_bias, first, count, bias[0]);
    a_.dt.along(2).read(b_, t, first, count, dt_[t]);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec dt = softplus(load(dt_[t] + i) + load(bias[0] + i));
      store(dt_[t] + i, at_most(at_least(dt, a_.dt_min), a_.dt_max));
    }
  }

  void read_normed(int64_t t, int64_t first, const Tensor& weight, float* to) const {
    a_.projected.along(2).read(b_, t, first, a_.N, to);
    if (!a_.has_norms) return;
    if (weight.data) read_parameter(weight, 0, a_.N, scratch_[0]);
    normalise(to, a_.N, a_.eps, weight.data ? scratch_[0] : nullptr);
  }

  void run_head() const {
    HeadState state(a_.state, a_.new_state, b_, index_, count_, a_.N, has_live_token(sequence_));
    const float rate = std::exp(parameter(a_.A_log, index_)), skip = parameter(a_.D, index_);
    for (int64_t t = 0; t < a_.T; ++t) {
      if (!sequence_.live(t)) continue;
      const float dt = dt_[t][0];
      ssd_step(state, count_, a_.N, std::exp(-rate * dt), dt, x_[t], B_[t], C_[t], y_[t]);
      for (int64_t p = 0; p < count_; ++p) y_[t][p] += skip * x_[t][p];
    }
  }

  void run_channels() const {
    const Rows skips(1, count_);
    read_parameter(a_.D, first_, count_, skips[0]);
    float *rates = scratch_[0], *state = scratch_[1];
    for (int64_t c = 0; c < count_; ++c) {
      std::fill_n(rates, 2 * scratch_.stride(), 0.0f);
      a_.A_log.along(1).read(first_ + c, 0, 0, a_.N, rates);
      for (int64_t n = 0; n < a_.N; n += kLanes) store(rates + n, -exp(load(rates + n)));
      if (a_.state.data) a_.state.along(2).read(b_, first_ + c, 0, a_.N, state);
      for (int64_t t = 0; t < a_.T; ++t) {
        if (!sequence_.live(t)) continue;
        const float dt = dt_[t][c], x = x_[t][c];
        Vec total{};
        for (int64_t n = 0; n < a_.N; n += kLanes) {
          const Vec next = load(state + n) * exp(load(rates + n) * dt) + dt * x * load(B_[t] + n);
          store(state + n, next);
          total += next * load(C_[t] + n);
        }
        y_[t][c] = sum(total) + skips[0][c] * x;
      }
      a_.new_state.along(2).write(b_, first_ + c, 0, a_.N, state);
    }
  }

  const MambaScan& a_;
  const Sequence sequence_;
  const int64_t b_, index_, first_, count_;
  const Rows x_{a_.T, count_}, dt_{a_.T, count_}, y_{a_.T, count_};
  const Rows B_{a_.T, a_.N}, C_{a_.T, a_.N}, scratch_{2, a_.N};
};

bool run_kernel(const MambaScan& a) {
  const int64_t width = a.heads ? a.channels / a.heads : kSlab, count = ceil_div(a.channels, width);
  return Pool::run(
      a.rows * count, a.useful_threads(4 * a.channels * a.N),
      [&](int64_t task, int64_t) { Task(a, task / count, task % count, width).run(); });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::MambaScan, mk::run_kernel)
