// A few tokens of a gated delta layer, in two jobs. In the first, a task convolves one head of q, k
// or v. In the second it takes some rows of one head's state through all tokens, so a state is read
// and written once. Whoever finishes a head's last rows applies its norm and its gate.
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

// A vector for each row, head and token. It starts with any contents.
class HeadVectors {
 public:
  HeadVectors(const Batch& batch, int64_t heads, int64_t width)
      : heads_(heads),
        T_(batch.T),
        stride_(round_up(width, kPanel)),
        data_(batch.rows * heads * T_ * stride_) {}

  Matrix of(int64_t b, int64_t h) const {
    return {data_ + (b * heads_ + h) * T_ * stride_, stride_};
  }

 private:
  const int64_t heads_, T_, stride_;
  const Buffer<float> data_;
};

class Layer {
 public:
  explicit Layer(const DeltaLayer& a) : a_(a) {}

  bool run() {
    const int64_t heads = 2 * a_.Hk + a_.Hv;
    const auto prepare = [&](int64_t task, int64_t) {
      const int64_t b = task / heads, h = task % heads;
      h < 2 * a_.Hk ? prepare_direction(b, h / a_.Hk, h % a_.Hk) : prepare_value(b, h - 2 * a_.Hk);
    };
    const auto advance = [&](int64_t task, int64_t) {
      const int64_t head = task / slabs_, b = head / a_.Hv, hv = head % a_.Hv;
      advance_state(b, hv, task % slabs_ * slab_rows_);
      if (++finished_slabs_[head] == slabs_) write_output(b, hv);
    };
    return Pool::run(a_.rows * heads, threads_, prepare) &&
           Pool::run(a_.rows * a_.Hv * slabs_, threads_, advance);
  }

 private:
  static constexpr int64_t kLeastRows = 16;    // of a task
  static constexpr int64_t kLeastWork = 8192;  // numbers of a state, times tokens, for a thread

  // `part` is 0 for q, 1 for k and 2 for v. `first` counts its own channels, and `interleaved`
  // those of an interleaved projection.
  void convolve(int part, int64_t b, int64_t first, int64_t interleaved, int64_t count,
                Matrix to) const {
    const DeltaLayer& a = a_;
    const auto run = [&](int64_t K, const Tensor& x, const Tensor& weight, const Tensor& bias,
                         const Tensor& window, const Tensor& next) {
      // The next task's channels follow these.
      weight.prefetch(first + count, 0, 0, count * K);
      for (int64_t k = 0; window.data && k < K - 1; ++k)
        window.prefetch(b, k, first + count, count);
      convolve_slab({a, first + count, K, true, x, weight, bias, window}, next, b, first, count,
                    to);
    };
    if (a.x.data != nullptr) {
      first += part * a.Hk * a.Dk;
      const int64_t shift = a.interleaved ? interleaved - first : 0;
      run(a.K, from_channel(a.x, shift), a.weight, a.bias, a.window, a.new_window);
    } else if (part == 0) {
      run(a.q_K, a.q, a.q_weight, a.q_bias, a.q_window, a.new_q_window);
    } else if (part == 1) {
      run(a.k_K, a.k, a.k_weight, a.k_bias, a.k_window, a.new_k_window);
    } else {
      run(a.v_K, a.v, a.v_weight, a.v_bias, a.v_window, a.new_v_window);
    }
  }

  // One head of q, if `part` is 0, or of k.
  void prepare_direction(int64_t b, int part, int64_t hk) const {
    const int64_t Dk = a_.Dk;
    const Matrix to = (part == 0 ? q_ : k_).of(b, hk);
    convolve(part, b, hk * Dk, hk * interleaved_width_ + part * Dk, Dk, to);
    const Sequence sequence(a_, b);
    const float length = part == 0 ? 1 / std::sqrt(float(Dk)) : 1;
    for (int64_t t = 0; t < a_.T; ++t) {
      if (!sequence.live(t)) continue;
      const float factor = length / std::sqrt(dot(to[t], to[t], round_up(Dk, kLanes)) + 1e-6f);
      for (int64_t d = 0; d < Dk; ++d) to[t][d] *= factor;
    }
  }

  void prepare_value(int64_t b, int64_t hv) const {
    convolve(2, b, hv * a_.Dv, interleaved_value(hv), a_.Dv, v_.of(b, hv));
    const Sequence sequence(a_, b);
    for (int64_t t = 0; t < a_.T; ++t) {
      if (!sequence.live(t)) continue;
      float beta;
      a_.b.read(b, t, a_.interleaved ? hv + hv / group_ * group_ : hv, 1, &beta);
      *beta_.of(b, hv)[t] = a_.beta_scale / (1 + std::exp(-beta));
      read_decays(b, t, hv, decay_.of(b, hv)[t]);
    }
  }

  int64_t interleaved_value(int64_t hv) const {
    return hv / group_ * interleaved_width_ + 2 * a_.Dk + hv % group_ * a_.Dv;
  }

  void read_decays(int64_t b, int64_t t, int64_t hv, float* to) const {
    const int64_t count = a_.per_key ? a_.Dk : 1;
    store(to + (count - 1) / kLanes * kLanes, Vec{});
    if (a_.interleaved) {
      a_.b.read(b, t, hv + (hv / group_ + 1) * group_, 1, to);
    } else {
      a_.a.along(2).read(b, t, hv * count, count, to);
    }
    float A_log;
    a_.A_log.along(a_.A_log_axis).from_column(hv).read(0, 0, 0, 1, &A_log);
    const float rate = std::exp(A_log), bound = a_.lower_bound;
    for (int64_t d = 0; d < count; d += kLanes) {
      float bias[kLanes] = {};
      read_parameter(a_.dt_bias, hv * count + d, std::min<int64_t>(kLanes, count - d), bias);
      const Vec dt = load(to + d) + load(bias);
      store(to + d, exp(a_.is_bounded ? bound * sigmoid(rate * dt) : -rate * softplus(dt)));
    }
    if (!a_.per_key) std::fill_n(to + 1, a_.Dk - 1, to[0]);
  }

  // Rows from `first` on. A few of them at a time meet all tokens while they are in L1.
  void advance_state(int64_t b, int64_t hv, int64_t first) const {
    const Sequence sequence(a_, b);
    const bool has_tokens = has_live_token(sequence);
    const Matrix q = q_.of(b, hv / group_), k = k_.of(b, hv / group_), v = v_.of(b, hv);
    const Matrix decay = decay_.of(b, hv), beta = beta_.of(b, hv);
    const int64_t end = std::min(first + slab_rows_, a_.Dv);
    for (int64_t row = first; row < end; row += kLeastRows) {
      const int64_t rows = std::min(kLeastRows, end - row);
      HeadState state(from_row(a_.state, row), from_row(a_.new_state, row), b, hv, rows, a_.Dk,
                      has_tokens);
      for (int64_t t = 0; t < a_.T; ++t) {
        if (!sequence.live(t)) continue;
        step({q[t], k[t], decay[t], *beta[t]}, rows, a_.Dk, state.from, state.stride, state.to,
             v[t] + row, v[t] + row);
        state.advance();
      }
    }
  }

  static Tensor from_row(Tensor state, int64_t row) {
    if (state.data != nullptr) state.data = state.row(0, 0, row);
    return state;
  }

  void write_output(int64_t b, int64_t hv) const {
    const int64_t Dv = a_.Dv;
    const Sequence sequence(a_, b);
    const Tensor z = a_.interleaved ? from_channel(a_.x, interleaved_value(hv) + group_ * Dv)
                                    : from_channel(a_.z, hv * Dv);
    const Rows scratch(2, Dv);
    float *weight = scratch[0], *gate = scratch[1];
    read_parameter(a_.norm_weight, 0, Dv, weight);
    for (int64_t t = 0; t < a_.T; ++t) {
      float* y = v_.of(b, hv)[t];
      if (sequence.live(t)) {
        normalise(y, Dv, a_.eps, weight);
        z.read(b, t, 0, Dv, gate);
        apply_gate(y, gate, Dv, a_.silu_gate);
      } else {
        std::fill_n(y, Dv, 0.0f);
      }
      a_.y.along(2).write(b, t, hv * Dv, Dv, y);
    }
  }

  const DeltaLayer& a_;
  const int64_t group_ = a_.Hv / a_.Hk, interleaved_width_ = 2 * a_.Dk + 2 * group_ * a_.Dv;
  const int64_t threads_ =
      std::clamp<int64_t>(a_.rows * a_.T * a_.Hv * a_.Dv * a_.Dk / kLeastWork, 1, a_.threads);
  // Heads are cut until each thread has two tasks.
  const int64_t slab_rows_ =
      round_up(ceil_div(a_.Dv, ceil_div(2 * threads_, a_.rows* a_.Hv)), kLeastRows);
  const int64_t slabs_ = ceil_div(a_.Dv, slab_rows_);
  const HeadVectors q_{a_, a_.Hk, a_.Dk}, k_{a_, a_.Hk, a_.Dk};
  const HeadVectors v_{a_, a_.Hv, a_.Dv};  // the rule's outputs replace them
  const HeadVectors decay_{a_, a_.Hv, a_.Dk}, beta_{a_, a_.Hv, 1};
  const std::unique_ptr<std::atomic<int64_t>[]> finished_slabs_{
      new std::atomic<int64_t>[a_.rows * a_.Hv]()};
};

bool run_kernel(const DeltaLayer& a) { return Layer(a).run(); }

}  // namespace
}  // namespace mk

MK_KERNEL(mk::DeltaLayer, mk::run_kernel)
