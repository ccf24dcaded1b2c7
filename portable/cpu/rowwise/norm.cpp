// y = (norm(x) * weight + bias) * gate(z), in which each part may be absent, or y = activation(x),
// and their gradients. A centered norm, which is a LayerNorm, first subtracts the row's mean.
#include "entry.h"
#include "rowwise/activations.h"
#include "rowwise/rows.h"

namespace mk {

// With `dy` the results are dx and dz, and without it y.
struct Norm {
  int64_t B, T, H, D, has_heads, weight_by_head, has_norm, centered;
  int64_t function;  // of z if there is a gate, and otherwise of x. -1 for none
  int64_t threads;
  double eps;
  Tensor x, z, weight, bias, dy, y, dx, dz;
};

namespace {

class Row {
 public:
  explicit Row(const Norm& a) : a_(a) {
    // A decoding step makes a Row for each call, so only what is read gets a value.
    std::fill(weight_ + (a.weight.data ? a.D : 0), weight_ + width_, 1.0f);
    if (a.bias.data || (!a.z.data && !a.dy.data)) std::fill_n(bias_, width_, 0.0f);
    if (a.weight.data && !a.weight_by_head) a.weight.along(0).read(0, 0, 0, a.D, weight_);
    if (a.bias.data) a.bias.along(0).read(0, 0, 0, a.D, bias_);
  }

  void run(int64_t index) {
    b_ = index / a_.H / a_.T, t_ = index / a_.H % a_.T, h_ = index % a_.H;
    read(a_.x, x_);
    if (a_.dy.data) read(a_.dy, dy_);
    if (a_.function >= 0 && !a_.z.data) return activate();
    if (a_.weight_by_head) a_.weight.along(1).read(h_, 0, 0, a_.D, weight_);
    if (a_.z.data) read(a_.z, z_);
    // The second pass takes out the rounding error of a mean that is far from zero.
    if (a_.centered) center(x_), center(x_);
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

  void center(float* row) const {
    Vec total{};
    for (int64_t i = 0; i < width_; i += kLanes) total += load(row + i);
    const float mean = sum(total) / a_.D;
    for (int64_t i = 0; i < width_; i += kLanes) store(row + i, load(row + i) - mean);
    std::fill(row + a_.D, row + width_, 0.0f);
  }

  void activate() const {
    float *x = x_, *dy = dy_;
    if (a_.dy.data) {
      apply(function_, x, width_,
            [=](int64_t i, Vec, Vec slope) { store(dy + i, load(dy + i) * slope); });
      write(a_.dx, dy);
    } else {
      apply(function_, x, width_, [=](int64_t i, Vec value, Vec) { store(x + i, value); });
      write(a_.y, x);
    }
  }

  void forward(float factor) const {
    float *x = x_, *weight = weight_, *bias = bias_;
    const auto scaled = [=](int64_t i) { return load(x + i) * factor * load(weight + i); };
    if (a_.z.data) {
      apply(function_, z_, width_,
            [=](int64_t i, Vec gate, Vec) { store(x + i, scaled(i) * gate); });
    } else {
      for (int64_t i = 0, n = width_; i < n; i += kLanes) store(x + i, scaled(i) + load(bias + i));
    }
    write(a_.y, x);
  }

  void backward(float factor) const {
    float *x = x_, *z = z_, *dy = dy_;
    for (int64_t i = 0; i < width_; i += kLanes) {
      store(dy + i, load(dy + i) * factor * load(weight_ + i));
    }
    if (a_.z.data) {
      apply(function_, z, width_, [=](int64_t i, Vec gate, Vec slope) {
        store(z + i, load(dy + i) * load(x + i) * slope);
        store(dy + i, load(dy + i) * gate);
      });
      write(a_.dz, z);
    }
    if (a_.has_norm) {
      const float along_x = dot(dy, x, width_) * factor * factor / a_.D;
      for (int64_t i = 0; i < width_; i += kLanes)
        store(dy + i, load(dy + i) - load(x + i) * along_x);
    }
    if (a_.centered) center(dy);
    write(a_.dx, dy);
  }

  const Norm& a_;
  const int64_t width_ = round_up(a_.D, kLanes);
  const Function function_ = Function(a_.function);
  const Matrix scratch_{Scratch<float>(5 * width_), width_};
  float *const x_ = scratch_[0], *const z_ = scratch_[1];
  float *const weight_ = scratch_[2], *const bias_ = scratch_[3], *const dy_ = scratch_[4];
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
