// SSD on a CPU. A task owns a slab of one group's heads for the whole sequence.
//
// Short calls step token by token on the state as it is stored. Longer ones take kChunk unmasked
// tokens at a time. With S the state before the chunk:
//
//   y_t = D(0,t) S C_t + sum_{s<=t} D(s,t) dt_s (C_t . B_s) x_s
//   S  <- S D(0,end) + sum_s D(s,end) dt_s x_s B_s^T
#include "entry.h"
#include "pool.h"
#include "ssd/chunk.h"

namespace mk {
namespace {

constexpr int kMinChunkedTokens = 12;

// Adds D x to the chunk's rows of y, applies the gate, and writes them out.
void finish(const Mamba& a, const Chunk& chunk, int64_t h, const float* skip, Matrix x, Matrix y) {
  for (int t = 0; t < chunk.count; ++t) {
    for (int64_t p = 0; p < a.P; p += kLanes) {
      store(y[t] + p, load(y[t] + p) + load(skip + p) * load(x[t] + p));
    }
  }
  if (a.z.data) chunk.read(a.z, h, x);
  for (int t = 0; a.z.data && t < chunk.count; ++t) {
    for (int64_t p = 0; p < a.P; p += kLanes)
      store(y[t] + p, load(y[t] + p) * silu(load(x[t] + p)));
  }
  chunk.write(a.y, h, y);
}

// One token on R state rows at once, whose independent sums hide the latency of each other.
template <int R>
void step_rows(int64_t N, const float* B, const float* C, float gate, float dt, const char* from,
               int64_t from_stride, float* to, const float* x, float* y) {
  const int64_t whole = N / kLanes * kLanes;
  const float* in[R];
  float drive[R];
  for (int r = 0; r < R; ++r) {
    in[r] = reinterpret_cast<const float*>(from + r * from_stride);
    drive[r] = dt * x[r];
  }
  Vec out[R] = {};
  for (int64_t n = 0; n < whole; n += kLanes) {
    const Vec writing = load(B + n), reading = load(C + n);
    MK_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec next = load(in[r] + n) * gate + drive[r] * writing;
      store(to + r * N + n, next);
      out[r] += next * reading;
    }
  }
  for (int r = 0; r < R; ++r) {
    y[r] = sum(out[r]);
    for (int64_t n = whole; n < N; ++n) {
      to[r * N + n] = in[r][n] * gate + drive[r] * B[n];
      y[r] += to[r * N + n] * C[n];
    }
  }
}

void run_stepwise(const Mamba& a, const Slab& slab) {
  const Rows rows(3, a.P);
  float *x = rows[0], *y = rows[1], *skip = rows[2];
  const auto new_state = [&](int64_t h, int64_t p) {
    return reinterpret_cast<float*>(a.new_state.row(slab.sequence, h, p));
  };
  Chunk token(a, slab, 1);
  Decays decays;
  int64_t next = token.take(slab.start);

  // The first token can read the caller's state where it lies, which saves a pass over it.
  bool unread = a.state.data != nullptr && a.state.strides[3] == 4 && token.count > 0;
  for (int64_t h = slab.first; !unread && h < slab.first + slab.count; ++h) {
    for (int64_t p = 0; p < a.P; ++p) {
      if (a.state.data == nullptr) {
        std::fill_n(new_state(h, p), a.N, 0.0f);
      } else if (a.state.data != a.new_state.data) {
        a.state.read(slab.sequence, h, p, a.N, new_state(h, p));
      }
    }
  }
  for (; token.count > 0; next = token.take(next), unread = false) {
    const Tensor& source = unread ? a.state : a.new_state;
    for (int64_t h = slab.first; h < slab.first + slab.count; ++h) {
      decays.take(a, slab, token, h);
      token.read(a.x, h, rows);
      read_skip(a, h, skip);
      for (int64_t p = 0; p < a.P;) {
        const bool four = p + 4 <= a.P;
        (four ? step_rows<4> : step_rows<1>)(a.N, token.B[0], token.C[0], decays.gate[0],
                                             decays.dt[0], source.row(slab.sequence, h, p),
                                             source.strides[2], new_state(h, p), x + p, y + p);
        p += four ? 4 : 1;
      }
      finish(a, token, h, skip, rows, rows.from(1, 0));
    }
  }
}

// The state is held transposed, in panels of [N][kPanel] that each stay in L1 for a chunk.
class Chunked {
 public:
  Chunked(const Mamba& a, const Slab& slab) : a_(a), slab_(slab) {}

  void run() {
    for_each_state_row([&](int64_t h, int64_t p, float* column) {
      if (a_.state.data == nullptr) return;
      a_.state.read(slab_.sequence, h, p, a_.N, row_[0]);
      for (int64_t n = 0; n < a_.N; ++n) column[n * kPanel] = row_[0][n];
    });
    for (int64_t i = 0; i < slab_.count; ++i) read_skip(a_, slab_.first + i, skips_[i]);
    for (int64_t t = slab_.start; t < slab_.stop;) {
      t = chunk_.take(t);
      chunk_.score();
      for (int64_t i = 0; i < slab_.count; ++i) run_head(i, t);
    }
    for_each_state_row([&](int64_t h, int64_t p, float* column) {
      float* to = reinterpret_cast<float*>(a_.new_state.row(slab_.sequence, h, p));
      for (int64_t n = 0; n < a_.N; ++n) to[n] = column[n * kPanel];
    });
  }

 private:
  Matrix panel(int64_t i, int64_t p) const {
    return {state_[(i * x_.stride() + p) / kPanel * width_], kPanel};
  }

  template <typename Visit>
  void for_each_state_row(Visit visit) const {
    for (int64_t i = 0; i < slab_.count; ++i) {
      for (int64_t p = 0; p < a_.P; ++p) visit(slab_.first + i, p, panel(i, p)[0] + p % kPanel);
    }
  }

  void run_head(int64_t i, int64_t next_token) {
    const int64_t h = slab_.first + i;
    const int count = chunk_.count;
    chunk_.read(a_.x, h, x_);
    decays_.take(a_, slab_, chunk_, h);
    decays_.between(decays_.dt, [&](int t, int s, Vec decay) {
      store(attend_[t] + s, decay * load(chunk_.scores[t] + s));
    });

    const Matrix attend{attend_[0], kSpan}, written{written_[0], kPanel}, B = chunk_.B,
                                                                          C = chunk_.C;
    const float whole = decays_.whole;
    for (int64_t p = 0; p < a_.P; p += kPanel) {
      const Matrix S = panel(i, p), x = x_.from(0, p), y = y_.from(0, p);
      for (int t = 0; t < count; t += 6) {
        prefetch(i, p, t, next_token);
        Tile<6> tile;
        tile.add(C.from(t, 0), S, a_.N);
        tile.scale_rows(decays_.before + t);
        tile.add(attend.from(t, 0), x, t);
        tile.add_lower(attend.from(t, t), x.from(t, 0));
        tile.store_to(y.from(t, 0));
      }
      for (int s = 0; s < count; ++s) {
        MK_UNROLL
        for (int j = 0; j < kPanel; j += kLanes)
          store(written[s] + j, load(x[s] + j) * decays_.after[s]);
      }
      for (int64_t n = 0; n < a_.N; n += 4) {
        const auto start = [=](int r, int j) { return load(S[n + r] + j) * whole; };
        update_tile(start, B.from(0, n), written, count, S.from(n, 0));
      }
    }
    finish(a_, chunk_, h, skips_[i], x_, y_);
  }

  // Tokens lie pages apart, beyond the reach of hardware prefetchers. This fetches six tokens of a
  // panel: the outputs of this head, and the inputs of the one that comes next.
  MK_INLINE void prefetch(int64_t i, int64_t p, int first, int64_t next_token) const {
    const bool wraps = i + 1 == slab_.count;
    const int64_t h = slab_.first + i, next_head = wraps ? slab_.first : h + 1;
    for (int t = first; t < std::min(first + 6, chunk_.count); ++t) {
      const int64_t token = chunk_.tokens[t], ahead = wraps ? next_token + t : token;
      a_.y.from_column(p).prefetch(slab_.b, token, h, kPanel);
      if (a_.z.data) a_.z.from_column(p).prefetch(slab_.b, token, h, kPanel);
      if (ahead >= slab_.stop) continue;
      a_.x.from_column(p).prefetch(slab_.b, ahead, next_head, kPanel);
      if (!wraps || p > 0) continue;
      a_.B.prefetch(slab_.b, ahead, slab_.B_group, a_.N);
      a_.C.prefetch(slab_.b, ahead, slab_.C_group, a_.N);
      a_.dt.prefetch(slab_.b, ahead, slab_.first, 1);
    }
  }

  const Mamba& a_;
  const Slab& slab_;
  Chunk chunk_{a_, slab_};
  Decays decays_;
  const int64_t width_ = chunk_.B.stride();
  const Rows x_{kChunk, a_.P}, y_{kChunk, a_.P}, skips_{slab_.count, a_.P}, row_{1, a_.N};
  const Rows state_{slab_.count * x_.stride() / kPanel * width_, kPanel};
  alignas(64) float attend_[kChunk][kSpan] = {};
  alignas(64) float written_[kChunk][kPanel];
};

bool run_kernel(const Mamba& a) {
  a.y.prefer_huge_pages(a.rows);
  const int64_t threads = a.useful_threads(a.H * a.P * a.N);
  return Pool::run(a.sequences() * a.slabs(), threads, [&](int64_t task, int64_t) {
    const Slab slab(a, task);
    zero_masked(a, slab, a.y, slab.first, slab.count * a.y.strides[2]);
    if (slab.stop - slab.start < kMinChunkedTokens) return run_stepwise(a, slab);
    Chunked(a, slab).run();
  });
}

}  // namespace
}  // namespace mk

MK_KERNEL(mk::Mamba, mk::run_kernel)
