// What the scan's forward and backward kernels share. Lanes run over a slab's channels, so that
// the sum over a channel's N states needs no shuffle. Tables such as the state are [N][channels].
#pragma once

#include "mamba/arguments.h"
#include "pool.h"

namespace mk {

// B or C. A variable one is a value for each n, and a constant one a table.
template <bool Constant>
class Projection {
 public:
  Projection(const MambaInputs& a, const Slab& slab, const Tensor& source, int64_t group)
      : source_(source),
        b_(slab.b),
        group_(group),
        N_(a.N),
        rows_(Constant ? a.N : 1, Constant ? slab.count : a.N) {
    for (int64_t n = 0; Constant && n < a.N; ++n) {
      source.along(0).read(slab.first, n, 0, slab.count, rows_[n]);
    }
  }

  void take(int64_t t) const {
    if (!Constant) source_.read(b_, t, group_, N_, rows_[0]);
  }

  // A copy that a loop can keep in registers.
  struct View {
    Matrix rows;
    Vec operator()(int64_t n, int64_t j) const {
      return Constant ? load(rows[n] + j) : splat(rows[0][n]);
    }
  };
  View view() const { return {rows_}; }

 private:
  const Tensor& source_;
  int64_t b_, group_, N_;
  Rows rows_;
};

template <bool ConstantB, bool ConstantC>
class Scan {
 public:
  Scan(const MambaInputs& a, const Slab& slab) : a(a), slab(slab) {
    for (int64_t n = 0; n < a.N; ++n) {
      a.A.along(0).read(slab.first, n, 0, slab.count, rates[n]);
      for (int64_t j = 0; j < width; j += kLanes) store(rates[n] + j, load(rates[n] + j) * kLog2e);
    }
    if (a.D.data) a.D.along(0).read(slab.first, 0, 0, slab.count, skip[0]);
    if (a.dt_bias.data) a.dt_bias.along(0).read(slab.first, 0, 0, slab.count, bias[0]);
  }

  void read_table(const Tensor& from, Matrix to) const {
    for (int64_t n = 0; from.data && n < a.N; ++n) {
      from.along(1).read(slab.sequence, slab.first, n, slab.count, to[n]);
    }
  }

  void write_table(const Tensor& to, Matrix from) const {
    for (int64_t n = 0; n < a.N; ++n) {
      to.along(1).write(slab.sequence, slab.first, n, slab.count, from[n]);
    }
  }

  void read(const Tensor& from, int64_t t, float* to) const {
    if (from.data) from.along(2).read(slab.b, t, slab.first, slab.count, to);
  }

  void write(const Tensor& to, int64_t t, const float* from) const {
    if (to.data) to.along(2).write(slab.b, t, slab.first, slab.count, from);
  }

  // Tokens lie pages apart, beyond the reach of hardware prefetchers.
  MK_INLINE void prefetch(const Tensor& x, int64_t t) const {
    if (x.data && t >= slab.start && t < slab.stop) x.prefetch(slab.b, t, slab.first, slab.count);
  }

  // Fills x, raw_dt, dt, B and C.
  void take(int64_t t) const {
    read(a.x, t, x[0]);
    read(a.dt, t, raw_dt[0]);
    B.take(t);
    C.take(t);
    for (int64_t j = 0; j < width; j += kLanes) {
      const Vec raw = load(raw_dt[0] + j) + load(bias[0] + j);
      store(raw_dt[0] + j, raw);
      store(dt[0] + j, a.dt_softplus ? softplus(raw) : raw);
    }
  }

  // Steps the state `from` to `to`, and leaves sum(C h) + D x in `y`. It shows each decay to
  // `keep(n, j, decay)`.
  template <typename Keep>
  void step(Matrix from, Matrix to, float* y, Keep keep) const {
    const Matrix A = rates;
    const auto writing = B.view();
    const auto reading = C.view();
    for (int64_t j = 0, N = a.N; j < width; j += kPanel) {
      Vec time[kVecs], drive[kVecs], total[kVecs];
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        const int64_t at = j + v * kLanes;
        time[v] = load(dt[0] + at);
        drive[v] = time[v] * load(x[0] + at);
        total[v] = load(skip[0] + at) * load(x[0] + at);
      }
      for (int64_t n = 0; n < N; ++n) {
        MK_UNROLL
        for (int v = 0; v < kVecs; ++v) {
          const int64_t at = j + v * kLanes;
          const Vec decay = exp2(time[v] * load(A[n] + at));
          const Vec h = decay * load(from[n] + at) + drive[v] * writing(n, at);
          keep(n, at, decay);
          store(to[n] + at, h);
          total[v] += h * reading(n, at);
        }
      }
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) store(y + j + v * kLanes, total[v]);
    }
  }

  void step(Matrix state, float* y) const {
    step(state, state, y, [](int64_t, int64_t, Vec) {});
  }

  const MambaInputs& a;
  const Slab& slab;
  const Rows rates{a.N, slab.count};  // A log2(e)
  const int64_t width = rates.stride();
  const Rows skip{1, width}, bias{1, width}, x{1, width}, raw_dt{1, width}, dt{1, width};
  const Projection<ConstantB> B{a, slab, a.B, slab.B_group};
  const Projection<ConstantC> C{a, slab, a.C, slab.C_group};
};

// Runs `Task<ConstantB, ConstantC>` on every slab.
template <template <bool, bool> class Task, typename Arguments>
bool run_slabs(const Arguments& a) {
  const int64_t threads = a.useful_threads(4 * a.H * a.N);
  return Pool::run(a.sequences() * a.slabs(), threads, [&](int64_t task, int64_t) {
    const Slab slab(a, task);
    if (a.B_groups && a.C_groups) return Task<false, false>(a, slab).run();
    if (a.B_groups) return Task<false, true>(a, slab).run();
    if (a.C_groups) return Task<true, false>(a, slab).run();
    Task<true, true>(a, slab).run();
  });
}

}  // namespace mk
