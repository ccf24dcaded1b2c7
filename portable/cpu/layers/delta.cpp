// A few tokens of a gated delta layer. A task owns one key head of one row, and its value heads.
#include "entry.h"
#include "gated_delta/step.h"
#include "layers/common.h"

namespace mk {

// Either x and its convolution are given, or q, k and v and theirs.
struct DeltaLayer : Batch {
  int64_t Hk, Hv, Dk, Dv, per_key, K, q_K, k_K, v_K, A_log_axis, silu_gate, interleaved, is_bounded;
  double eps, beta_scale, lower_bound;
  Tensor x, weight, bias, window, new_window;
  Tensor q, q_weight, q_bias, q_window, new_q_window;
  Tensor k, k_weight, k_bias, k_window, new_k_window;
  Tensor v, v_weight, v_bias, v_window, new_v_window;
  Tensor z, b, a, A_log, dt_bias, norm_weight, state, new_state, y;
};

namespace {

class KeyHead {
 public:
  KeyHead(const DeltaLayer& a, int64_t b, int64_t hk) : a_(a), sequence_(a, b), b_(b), hk_(hk) {}

  void run() {
    convolve(0, hk_ * a_.Dk, 0, a_.Dk, q_);
    convolve(1, hk_ * a_.Dk, a_.Dk, a_.Dk, k_);
    for (int64_t t = 0; t < a_.T; ++t) {
      scale_to_length(q_[t], 1 / std::sqrt(float(a_.Dk)));
      scale_to_length(k_[t], 1);
    }
    read_parameter(a_.norm_weight, 0, a_.Dv, norm_weight_);
    for (int64_t g = 0; g < group_; ++g) run_value_head(g);
  }

 private:
  // `part` is 0 for q, 1 for k and 2 for v. `first` counts its own channels, and `within` those of
  // this key head in an interleaved projection.
  void convolve(int part, int64_t first, int64_t within, int64_t count, Matrix to) const {
    const DeltaLayer& a = a_;
    const auto run = [&](int64_t K, Tensor x, Tensor weight, Tensor bias, Tensor window,
                         Tensor next) {
      convolve_slab({a, first + count, K, true, x, weight, bias, window}, next, b_, first, count,
                    to);
    };
    if (a.x.data != nullptr) {
      first += part * a.Hk * a.Dk;
      const int64_t shift = a.interleaved ? hk_ * interleaved_width_ + within - first : 0;
      run(a.K, from_channel(a.x, shift), a.weight, a.bias, a.window, a.new_window);
    } else if (part == 0) {
      run(a.q_K, a.q, a.q_weight, a.q_bias, a.q_window, a.new_q_window);
    } else if (part == 1) {
      run(a.k_K, a.k, a.k_weight, a.k_bias, a.k_window, a.new_k_window);
    } else {
      run(a.v_K, a.v, a.v_weight, a.v_bias, a.v_window, a.new_v_window);
    }
  }

  void scale_to_length(float* x, float length) const {
    const float factor = length / std::sqrt(dot(x, x, round_up(a_.Dk, kLanes)) + 1e-6f);
    for (int64_t d = 0; d < a_.Dk; ++d) x[d] *= factor;
  }

  void run_value_head(int64_t g) {
    const int64_t hv = hk_ * group_ + g, Dv = a_.Dv;
    convolve(2, hv * Dv, 2 * a_.Dk + g * Dv, Dv, v_);
    HeadState state(a_.state, a_.new_state, b_, hv, Dv, a_.Dk, has_live_token(sequence_));
    const int64_t z_within = hk_ * interleaved_width_ + 2 * a_.Dk + (group_ + g) * Dv;
    const Tensor z = a_.interleaved ? from_channel(a_.x, z_within) : from_channel(a_.z, hv * Dv);
    for (int64_t t = 0; t < a_.T; ++t) {
      std::fill_n(y_, Dv, 0.0f);
      if (sequence_.live(t)) {
        read_gates(t, g);
        step({q_[t], k_[t], gate_, beta(t, g)}, Dv, a_.Dk, state.from, state.stride, state.to,
             v_[t], y_);
        state.advance();
        normalise(y_, Dv, a_.eps, norm_weight_);
        z.read(b_, t, 0, Dv, z_);
        apply_gate(y_, z_, Dv, a_.silu_gate);
      }
      a_.y.along(2).write(b_, t, hv * Dv, Dv, y_);
    }
  }

  float beta(int64_t t, int64_t g) const {
    float value;
    a_.b.read(b_, t, hk_ * group_ * (a_.interleaved ? 2 : 1) + g, 1, &value);
    return a_.beta_scale / (1 + std::exp(-value));
  }

  void read_gates(int64_t t, int64_t g) {
    const int64_t hv = hk_ * group_ + g, count = a_.per_key ? a_.Dk : 1;
    if (a_.interleaved) {
      a_.b.read(b_, t, (2 * hk_ + 1) * group_ + g, 1, gate_);
    } else {
      a_.a.along(2).read(b_, t, hv * count, count, gate_);
    }
    read_parameter(a_.dt_bias, hv * count, count, dt_bias_);
    float A_log;
    a_.A_log.along(a_.A_log_axis).from_column(hv).read(0, 0, 0, 1, &A_log);
    const float rate = std::exp(A_log), bound = a_.lower_bound;
    for (int64_t d = 0; d < count; d += kLanes) {
      const Vec dt = load(gate_ + d) + load(dt_bias_ + d);
      store(gate_ + d, exp(a_.is_bounded ? bound * sigmoid(rate * dt) : -rate * softplus(dt)));
    }
    if (!a_.per_key) std::fill_n(gate_ + 1, a_.Dk - 1, gate_[0]);
  }

  const DeltaLayer& a_;
  const Sequence sequence_;
  const int64_t b_, hk_, group_ = a_.Hv / a_.Hk;
  const int64_t interleaved_width_ = 2 * a_.Dk + 2 * group_ * a_.Dv;
  const Rows q_{a_.T, a_.Dk}, k_{a_.T, a_.Dk}, v_{a_.T, a_.Dv};
  const Rows scratch_{5, std::max(a_.Dk, a_.Dv)};
  float *const gate_ = scratch_[0], *const dt_bias_ = scratch_[1], *const y_ = scratch_[2];
  float *const z_ = scratch_[3], *const norm_weight_ = scratch_[4];
};

bool run_kernel(const DeltaLayer& a) {
  return Pool::run(a.rows * a.Hk, a.useful_threads(a.Hv * a.Dv * a.Dk),
                   [&](int64_t task, int64_t) { KeyHead(a, task / a.Hk, task % a.Hk).run(); });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::DeltaLayer, mk::run_kernel)
