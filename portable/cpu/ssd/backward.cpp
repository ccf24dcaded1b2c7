// SSD's gradients on a CPU. A task takes the heads of its slab in turn. It keeps the state at the
// start of each chunk, and walks back with H, the gradient of the state. With u = dt x, g the
// gradient of S C, and W[t][s] = D(s,t) g_t . u_s:
//
//   du_s = D(s,end) H B_s    + sum_{t>=s} D(s,t) (C_t . B_s) g_t
//   dB_s = D(s,end) H^T u_s  + sum_{t>=s} W[t][s] C_t
//   dC_t = D(0,t) S^T g_t    + sum_{s<=t} W[t][s] B_s
//   H   <- H D(0,end) + sum_t D(0,t) g_t C_t^T
//
// A log decay's gradient sums the terms whose decay spans its token, so nothing cancels.
#include <vector>

#include "entry.h"
#include "pool.h"
#include "ssd/chunk.h"

namespace mk {
namespace {

class Backward {
 public:
  Backward(const MambaBackward& a, const Slab& slab) : a_(a), slab_(slab) {
    std::fill_n(ones_, kSpan, 1.0f);
    for (int64_t t = slab.start, live = 0; t < slab.stop; ++t) {
      if (slab.live(t) && live++ % kChunk == 0) starts_.push_back(t);
    }
  }

  void run() {
    for (const Tensor* x : {&a_.dx, &a_.dz, &a_.d_dt}) {
      zero_masked(a_, slab_, *x, slab_.first, slab_.count * x->strides[2]);
    }
    for (const Tensor* x : {&a_.dB, &a_.dC}) zero_masked(a_, slab_, *x, slab_.index, 4 * a_.N);

    const int64_t chunks = starts_.size();
    const Rows states((chunks + 1) * rows_, width_);
    const auto state = [&](int64_t c) { return states.from(c * rows_, 0); };
    for (h_ = slab_.first; h_ < slab_.first + slab_.count; ++h_) {
      const Matrix H = state(chunks);
      read_state(a_.state, state(0));
      for (int64_t c = 0; c + 1 < chunks; ++c) {
        take(c, c + 1);
        decays_.between(decays_.dt, [](int, int, Vec) {});
        advance(state(c), x_, decays_.after, chunk_.B, state(c + 1));
      }
      read_state(a_.d_new_state, H);
      read_skip(a_, h_, skip_[0]);
      std::fill_n(dD_[0], rows_, 0.0f);
      dA_ = d_bias_ = 0.0f;
      for (int64_t c = chunks - 1; c >= 0; --c) step_back(c, state(c), H);

      for (int64_t p = 0; p < a_.P; ++p) a_.d_state.write(slab_.sequence, h_, p, a_.N, H[p]);
      a_.dA.write(slab_.sequence, h_, 0, 1, &dA_);
      a_.d_bias.write(slab_.sequence, h_, 0, 1, &d_bias_);
      a_.dD.along(2).write(slab_.sequence, h_, 0, a_.P, dD_[0]);
    }
  }

 private:
  void read_state(const Tensor& from, Matrix to) const {
    std::fill_n(to[0], rows_ * width_, 0.0f);
    for (int64_t p = 0; from.data && p < a_.P; ++p) from.read(slab_.sequence, h_, p, a_.N, to[p]);
  }

  // Reads chunk c, and starts to fetch the one that comes next.
  void take(int64_t c, int64_t next) {
    chunk_.take(starts_[c]);
    chunk_.read(a_.x, h_, x_);
    decays_.take(a_, slab_, chunk_, h_);
    for (int64_t t = 0; next >= 0 && t < std::min<int64_t>(kChunk, slab_.stop - starts_[next]);
         ++t) {
      a_.x.prefetch(slab_.b, starts_[next] + t, h_, a_.P);
      if (next < c) a_.dy.prefetch(slab_.b, starts_[next] + t, h_, a_.P);
    }
  }

  // to = from D(0,end) + (weights values)^T @ keys
  void advance(Matrix from, Matrix values, const float* weights, Matrix keys, Matrix to) const {
    const float whole = decays_.whole;
    for (int t = 0; t < chunk_.count; ++t) {
      for (int64_t p = 0; p < rows_; p += kLanes)
        store(scaled_[t] + p, load(values[t] + p) * weights[t]);
    }
    for (int64_t p = 0; p < a_.P; p += 4) {
      for (int64_t n = 0; n < width_; n += kPanel) {
        const auto start = [=](int r, int j) { return load(from[p + r] + n + j) * whole; };
        update_tile(start, scaled_.from(0, p), keys.from(0, n), chunk_.count, to.from(p, n));
      }
    }
  }

  void step_back(int64_t c, Matrix S, Matrix H) {
    take(c, c - 1);
    chunk_.score();
    chunk_.read(a_.dy, h_, g_);
    const int count = chunk_.count;
    for (int t = 0; t < count; ++t) {
      for (int64_t p = 0; p < rows_; p += kLanes) store(u_[t] + p, load(x_[t] + p) * decays_.dt[t]);
    }
    decays_.between(ones_, [&](int t, int s, Vec decay) {
      store(between_[t] + s, decay);
      store(attend_[t] + s, decay * load(chunk_.scores[t] + s));
    });
    if (a_.z.data) gate_gradients(S);

    multiply_transposed(g_, count, u_, count, rows_, {W_[0], kSpan});
    for (int t = 0; t < kChunk; ++t) {
      for (int s = 0; s < kChunk; ++s) {
        const bool pair = s <= t && t < count;
        W_transposed_[s][t] = W_[t][s] = pair ? W_[t][s] * between_[t][s] : 0.0f;
        attend_transposed_[s][t] = pair ? attend_[t][s] : 0.0f;
      }
    }
    float from_state[kChunk], into_state[kChunk];
    projection_gradient(a_.dC, g_, S, decays_.before, W_, chunk_.B, chunk_.C, from_state);
    projection_gradient(a_.dB, u_, H, decays_.after, W_transposed_, chunk_.C, chunk_.B, into_state);

    float d_logs[kChunk];
    log_decay_gradients(decays_.whole * dot(S[0], H[0], a_.P * width_), from_state, into_state,
                        d_logs);
    input_gradients(H, d_logs);
    advance(H, g_, decays_.before, chunk_.C, H);
  }

  // Recomputes the outputs to write dz, and takes g through the gate.
  void gate_gradients(Matrix S) {
    const int count = chunk_.count;
    multiply_transposed(chunk_.C, count, S, rows_, width_, du_);
    add_within_chunk(du_, rows_, decays_.before, attend_, u_);
    chunk_.read(a_.z, h_, scaled_);
    for (int t = 0; t < count; ++t) {
      for (int64_t p = 0; p < rows_; p += kLanes) {
        const Vec y = load(du_[t] + p) + load(skip_[0] + p) * load(x_[t] + p);
        const Vec z = load(scaled_[t] + p), dy = load(g_[t] + p);
        store(du_[t] + p, dy * y * silu_slope(z));
        store(g_[t] + p, dy * silu(z));
      }
    }
    chunk_.write(a_.dz, h_, du_);
  }

  // x = weights x + pairs @ others
  void add_within_chunk(Matrix x, int64_t width, const float* weights, float (*pairs)[kSpan],
                        Matrix others) const {
    for (int t = 0; t < chunk_.count; t += 6) {
      for (int64_t j = 0; j < width; j += kPanel) {
        Tile<6> tile;
        tile.load_from(x.from(t, j));
        tile.scale_rows(weights + t);
        tile.add({pairs[t], kSpan}, others.from(0, j), chunk_.count);
        tile.store_to(x.from(t, j));
      }
    }
  }

  // Adds this head's share of dB or dC. `terms` gets the state's part of it, dotted with `own`.
  void projection_gradient(const Tensor& total, Matrix signal, Matrix state, const float* weights,
                           float (*pairs)[kSpan], Matrix others, Matrix own, float* terms) const {
    for (int64_t n = 0; n < width_; n += kPanel) {
      multiply_panel(signal, chunk_.count, state.from(0, n), a_.P, share_.from(0, n));
    }
    for (int t = 0; t < chunk_.count; ++t) terms[t] = weights[t] * dot(share_[t], own[t], width_);
    add_within_chunk(share_, width_, weights, pairs, others);
    const bool first = h_ == slab_.first;
    for (int t = 0; t < chunk_.count; ++t) {
      float* to = reinterpret_cast<float*>(total.row(slab_.b, chunk_.tokens[t], slab_.index));
      const float* __restrict part = share_[t];
      for (int64_t n = 0, N = a_.N; n < N; ++n) to[n] = first ? part[n] : to[n] + part[n];
    }
  }

  void log_decay_gradients(float overlap, const float* from_state, const float* into_state,
                           float* d_logs) const {
    const int count = chunk_.count;
    for (int r = 0; r < count; ++r) {
      d_logs[r] = overlap;
      overlap += into_state[r];
    }
    for (int t = 0; t < count; ++t) {
      float reaching = from_state[t];  // all that token t reads from before token r
      for (int r = 0; r <= t; ++r) {
        d_logs[r] += reaching;
        reaching += W_[t][r] * chunk_.scores[t][r];
      }
    }
  }

  void input_gradients(Matrix H, const float* d_logs) {
    const int count = chunk_.count;
    multiply_transposed(chunk_.B, count, H, rows_, width_, du_);
    add_within_chunk(du_, rows_, decays_.after, attend_transposed_, g_);
    float slopes[kSpan];
    for (int t = 0; t < count; t += kLanes)
      store(slopes + t, a_.time_step_slope(load(decays_.raw_dt + t)));
    const float A = scalar_at(a_.A, h_);
    float dA = 0.0f, d_bias = 0.0f;
    for (int t = 0; t < count; ++t) {
      const float d_raw = (d_logs[t] * A + dot(du_[t], x_[t], rows_)) * slopes[t];
      a_.d_dt.write(slab_.b, chunk_.tokens[t], h_, 1, &d_raw);
      dA += d_logs[t] * decays_.dt[t];
      d_bias += d_raw;
      for (int64_t p = 0; p < rows_; p += kLanes) {
        const Vec g = load(g_[t] + p);
        store(du_[t] + p, load(du_[t] + p) * decays_.dt[t] + g * load(skip_[0] + p));
        store(dD_[0] + p, load(dD_[0] + p) + g * load(x_[t] + p));
      }
    }
    dA_ += dA;
    d_bias_ += d_bias;
    chunk_.write(a_.dx, h_, du_);
  }

  const MambaBackward& a_;
  const Slab& slab_;
  Chunk chunk_{a_, slab_};
  Decays decays_;
  const int64_t rows_ = round_up(a_.P, kPanel), width_ = chunk_.B.stride();
  std::vector<int64_t> starts_;
  int64_t h_ = 0;
  float dA_ = 0.0f, d_bias_ = 0.0f, ones_[kSpan];
  const Rows x_{kChunk, rows_}, u_{kChunk, rows_}, g_{kChunk, rows_}, du_{kChunk, rows_};
  const Rows scaled_{kChunk, rows_}, share_{kChunk, width_}, skip_{1, rows_}, dD_{1, rows_};
  using Pairs = float[kChunk][kSpan];
  alignas(64) Pairs between_ = {}, attend_ = {}, attend_transposed_ = {}, W_ = {},
                    W_transposed_ = {};
};

bool run_slabs(const MambaBackward& a, int64_t threads) {
  return Pool::run(a.sequences() * a.slabs(), threads, [&](int64_t task, int64_t) {
    const Slab slab(a, task);
    Backward(a, slab).run();
  });
}

// A task for each head, with shares of dB and dC of its own. A second job adds those of a slab in
// the order in which one task would, so no bit of a result changes.
bool run_heads(const MambaBackward& a, int64_t threads) {
  const int64_t size = a.rows * a.T * a.H * a.N, row = a.N * sizeof(float);
  const Buffer<float> shares(2 * size);
  const auto as_tensor = [&](float* data) {
    const int64_t token = a.H * row;
    return Tensor{reinterpret_cast<char*>(data), Dtype::kFloat32, {a.T * token, token, row, 4}};
  };
  MambaBackward by_head = a;
  by_head.slab = 1, by_head.dB = as_tensor(shares), by_head.dC = as_tensor(shares + size);
  by_head.dB.prefer_huge_pages(2 * a.rows);
  const auto add = [&](const Tensor& parts, const Tensor& total, int64_t b, int64_t t) {
    for (int64_t index = 0; index < a.slabs(); ++index) {
      const Slab slab(a, index);
      const float* __restrict from = reinterpret_cast<float*>(parts.row(b, t, slab.first));
      float* to = reinterpret_cast<float*>(total.row(b, t, index));
      std::copy_n(from, a.N, to);
      for (int64_t h = 1, N = a.N; h < slab.count; ++h) {
        for (int64_t n = 0; n < N; ++n) to[n] += from[h * N + n];
      }
    }
  };
  return run_slabs(by_head, threads) &&
         Pool::run(a.rows * a.T, threads, [&](int64_t token, int64_t) {
           add(by_head.dB, a.dB, token / a.T, token % a.T);
           add(by_head.dC, a.dC, token / a.T, token % a.T);
         });
}

bool run_kernel(const MambaBackward& a) {
  for (const Tensor* x : {&a.dx, &a.dz, &a.dB, &a.dC}) x->prefer_huge_pages(a.rows);
  const int64_t threads = a.useful_threads(4 * a.H * a.P * a.N);
  const bool leaves_threads_idle = a.sequences() * a.slabs() < threads && a.slabs() < a.H;
  return leaves_threads_idle ? run_heads(a, threads) : run_slabs(a, threads);
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::MambaBackward, mk::run_kernel)
