// The selective scan's gradients on a CPU. A task keeps its slab's state every kSegment tokens. It
// replays one segment at a time, and walks back with H, the gradient of the state. With a the
// decay, g the gradient of sum(C h), and u = dt x:
//
//   H += g C      dC = g h      dB = H u      du = sum(H B)      d(dt A) = H a h_(t-1)      H *= a
#include "entry.h"
#include "selective_scan/scan.h"

namespace mk {
namespace {

constexpr int64_t kSegment = 16;

// The gradient of B or C. A constant one's is summed over tokens, and a variable one's over lanes.
template <bool Constant>
class Gradient {
 public:
  Gradient(int64_t N, int64_t width) : N_(N), sums_(N, Constant ? width : kLanes) {}

  void add(int64_t n, int64_t j, Vec x) const {
    float* to = sums_[n] + (Constant ? j : 0);
    store(to, load(to) + x);
  }

  void finish_token(const Tensor& to, const Slab& slab, int64_t t) const {
    if (Constant) return;
    float* row = reinterpret_cast<float*>(to.row(slab.b, t, slab.index));
    const auto take = [table = table()](int64_t n) {
      const Vec lanes = load(table[n]);
      store(table[n], Vec{});
      return lanes;
    };
    int64_t n = 0;
    for (; n + 4 <= N_; n += 4) {
      const Vec four[] = {take(n), take(n + 1), take(n + 2), take(n + 3)};
      store(row + n, sums(four));
    }
    for (; n < N_; ++n) row[n] = sum(take(n));
  }

  Matrix table() const { return sums_; }

 private:
  int64_t N_;
  Rows sums_;
};

template <bool ConstantB, bool ConstantC>
class Backward {
 public:
  Backward(const MambaBackward& a, const Slab& slab) : a_(a), slab_(slab), scan_(a, slab) {}

  void run() const {
    const int64_t segments = ceil_div(slab_.stop - slab_.start, kSegment);
    const Rows checkpoints((segments + 1) * N_, width_);
    scan_.read_table(a_.state, checkpoints);
    for (int64_t i = 0; i + 1 < segments; ++i) {
      stop_if_asked();
      const Matrix next = checkpoints.from((i + 1) * N_, 0);
      std::copy_n(checkpoints[i * N_], N_ * width_, next[0]);
      for (int64_t t = slab_.start + i * kSegment, end = t + kSegment; t < end; ++t) {
        if (!slab_.live(t)) continue;
        for (const Tensor* x : {&a_.x, &a_.dt}) scan_.prefetch(*x, t + 4);
        scan_.take(t);
        scan_.step(next, outputs_[0]);
      }
    }

    scan_.read_table(a_.d_new_state, H_);
    for (int64_t i = segments - 1; i >= 0; --i) {
      stop_if_asked();
      std::copy_n(checkpoints[i * N_], N_ * width_, states_[0]);
      const int64_t first = slab_.start + i * kSegment;
      run_segment(first, std::min(first + kSegment, slab_.stop));
    }

    scan_.write_table(a_.d_state, H_);
    scan_.write_table(a_.dA, dA_);
    if (ConstantB) scan_.write_table(a_.dB, dB_.table());
    if (ConstantC) scan_.write_table(a_.dC, dC_.table());
    a_.dD.along(1).write(slab_.sequence, slab_.first, 0, slab_.count, dD_[0]);
    a_.d_bias.along(1).write(slab_.sequence, slab_.first, 0, slab_.count, d_bias_[0]);
  }

 private:
  void run_segment(int64_t first, int64_t end) const {
    int64_t slot = 0;
    for (int64_t t = first; t < end; ++t) {
      if (!slab_.live(t)) continue;
      for (const Tensor* x : {&a_.z, &a_.dy, &a_.dx, &a_.d_dt, &a_.dz}) scan_.prefetch(*x, t);
      const Matrix decays = decays_.from(slot * N_, 0);
      scan_.take(t);
      scan_.step(states_.from(slot * N_, 0), states_.from((slot + 1) * N_, 0), outputs_[slot],
                 [=](int64_t n, int64_t j, Vec decay) { store(decays[n] + j, decay); });
      ++slot;
    }
    for (int64_t t = end - 1; t >= first; --t) {
      for (const Tensor* x : {&a_.x, &a_.dt}) scan_.prefetch(*x, t - kSegment);
      if (slab_.live(t)) {
        step_back(t, --slot);
      } else {
        for (const Tensor* x : {&a_.dx, &a_.d_dt, &a_.dz}) scan_.write(*x, t, zeros_[0]);
      }
      dB_.finish_token(a_.dB, slab_, t);
      dC_.finish_token(a_.dC, slab_, t);
    }
  }

  void step_back(int64_t t, int64_t slot) const {
    float *dy = rows_[0], *z = rows_[1], *dx = rows_[2], *d_dt = rows_[3];
    scan_.take(t);
    scan_.read(a_.dy, t, dy);
    scan_.read(a_.z, t, z);
    const Matrix before = states_.from(slot * N_, 0), after = states_.from((slot + 1) * N_, 0);
    const Matrix decays = decays_.from(slot * N_, 0), A = scan_.rates, H = H_, dA = dA_;
    const auto B = scan_.B.view();
    const auto C = scan_.C.view();
    for (int64_t j = 0; j < width_; j += kLanes) {
      const Vec x = load(scan_.x[0] + j), dt = load(scan_.dt[0] + j), u = dt * x;
      Vec g = load(dy + j), du{}, by_decay{};
      if (a_.z.data) {
        const Vec gate = load(z + j);
        store(z + j, g * load(outputs_[slot] + j) * silu_slope(gate));
        g *= silu(gate);
      }
      for (int64_t n = 0, N = N_; n < N; ++n) {
        const Vec dh = load(H[n] + j) + g * C(n, j), passed = dh * load(decays[n] + j);
        const Vec d_exponent = passed * load(before[n] + j);
        dC_.add(n, j, g * load(after[n] + j));
        dB_.add(n, j, dh * u);
        du += dh * B(n, j);
        by_decay += d_exponent * load(A[n] + j);
        store(dA[n] + j, load(dA[n] + j) + d_exponent * dt);
        store(H[n] + j, passed);
      }
      Vec d_raw = by_decay * (1 / kLog2e) + du * x;
      if (a_.dt_softplus) d_raw *= sigmoid(load(scan_.raw_dt[0] + j));
      store(dx + j, du * dt + g * load(scan_.skip[0] + j));
      store(d_dt + j, d_raw);
      store(dD_[0] + j, load(dD_[0] + j) + g * x);
      store(d_bias_[0] + j, load(d_bias_[0] + j) + d_raw);
    }
    scan_.write(a_.dx, t, dx);
    scan_.write(a_.d_dt, t, d_dt);
    scan_.write(a_.dz, t, z);
  }

  const MambaBackward& a_;
  const Slab& slab_;
  const Scan<ConstantB, ConstantC> scan_;
  const int64_t N_ = a_.N, width_ = scan_.width;
  const int64_t held_ = std::min(kSegment, slab_.stop - slab_.start);
  const Rows states_{(held_ + 1) * N_, width_}, decays_{held_ * N_, width_};
  const Rows outputs_{kSegment, width_}, rows_{4, width_}, zeros_{1, width_};
  const Rows H_{N_, width_}, dA_{N_, width_}, dD_{1, width_}, d_bias_{1, width_};
  const Gradient<ConstantB> dB_{N_, width_};
  const Gradient<ConstantC> dC_{N_, width_};
};

bool run_kernel(const MambaBackward& a) {
  for (const Tensor* x : {&a.dx, &a.d_dt, &a.dz}) x->prefer_huge_pages(a.rows);
  return run_slabs<Backward>(a);
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::MambaBackward, mk::run_kernel)
