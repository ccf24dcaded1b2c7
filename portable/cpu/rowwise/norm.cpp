// y = rms_norm(x) * weight * gate(z), in which each factor may be absent, and its gradients.
#include "entry.h"
#include "rowwise/rows.h"

namespace mk {

// With `dy` the results are dx and dz, and without it y.
struct Norm {
  int64_t B, T, H, D, has_heads, weight_by_head, has_norm, silu_gate, threads;
  double eps;
  Tensor x, z, weight, dy, y, dx, dz;
};

namespace {

class Row {
 public:
  explicit Row(const Norm& a) : a_(a) {
    std::fill_n(weight_, a.D, 1.0f);
    if (a.weight.data && !a.weight_by_head) a.weight.along(0).read(0, 0, 0, a.D, weight_);
  }

  void run(int64_t index) {
    b_ = index / a_.H / a_.T, t_ = index / a_.H % a_.T, h_ = index % a_.H;
    if (a_.weight_by_head) a_.weight.along(1).read(h_, 0, 0, a_.D, weight_);
    read(a_.x, x_);
    if (a_.z.data) read(a_.z, z_);
    const float factor = a_.has_norm ? 1 / std::sqrt(dot(x_, x_, width_) / a_.D + a_.eps) : 1;
    a_.dy.data ? backward(factor) : forward(factor);
  }

 private:
  void read(const Tensor& x, float* to) const {
    x.along(a_.has_heads ? 3 : 2).read(b_, t_, h_, a_.D, to);
    std::fill(to + a_.D, to + width_, 0.0f);
  }

  void write(const Tensor& x, const float* from) const {
    x.along(a_.has_heads ? 3 : 2).write(b_, t_, h_, a_.D, from);
  }

  void forward(float factor) {
    const bool has_gate = a_.z.data != nullptr, is_silu = a_.silu_gate;
    for (int64_t i = 0; i < width_; i += kLanes) {
      Vec y = load(x_ + i) * factor * load(weight_ + i);
      if (has_gate) y *= sigmoid(load(z_ + i)) * (is_silu ? load(z_ + i) : splat(1));
      store(x_ + i, y);
    }
    write(a_.y, x_);
  }

  void backward(float factor) {
    const bool has_gate = a_.z.data != nullptr, is_silu = a_.silu_gate;
    read(a_.dy, dy_);
    for (int64_t i = 0; i < width_; i += kLanes) {
      Vec signal = load(dy_ + i) * factor * load(weight_ + i);
      if (has_gate) {
        const Vec z = load(z_ + i), s = sigmoid(z);
        store(z_ + i, signal * load(x_ + i) * s * (is_silu ? 1 + z * (1 - s) : 1 - s));
        signal *= is_silu ? s * z : s;
      }
      store(dy_ + i, signal);
    }
    if (a_.has_norm) {
      const float along_x = dot(dy_, x_, width_) * factor * factor / a_.D;
      for (int64_t i = 0; i < width_; i += kLanes) {
        store(dy_ + i, load(dy_ + i) - load(x_ + i) * along_x);
      }
    }
    write(a_.dx, dy_);
    if (has_gate) write(a_.dz, z_);
  }

  const Norm& a_;
  const int64_t width_ = round_up(a_.D, kLanes);
  const Rows scratch_{4, a_.D};
  float *const x_ = scratch_[0], *const z_ = scratch_[1];
  float *const weight_ = scratch_[2], *const dy_ = scratch_[3];
  int64_t b_ = 0, t_ = 0, h_ = 0;
};

bool run_kernel(const Norm& a) {
  for (const Tensor* result : {&a.y, &a.dx, &a.dz}) result->prefer_huge_pages(a.B);
  return in_runs_of_rows(a.B * a.T * a.H, a.D, a.threads, [&](int64_t first, int64_t end) {
    Row row(a);
    for (int64_t index = first; index < end; ++index) row.run(index);
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Norm, mk::run_kernel)
