// The gated delta rule on a CPU. A task owns some value rows of one head for the whole sequence.
//
// Short calls step token by token on the state as it is stored. Longer ones take kChunk unmasked
// tokens at a time. With S the state before the chunk and D(s,t) the decay after s through t:
//
//   u_t = beta_t (v_t - S (D(0,t) k_t) - sum_{s<t}  (k_t . D(s,t) k_s) u_s)
//   y_t =               S (D(0,t) q_t) + sum_{s<=t} (q_t . D(s,t) k_s) u_s
//   S  <- S D(0,C) + sum_s u_s (D(s,C) k_s)^T
//
// Decays are only ever multiplied, so zero and tiny gates need no special case.
#include "gated_delta.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "pool.h"
#include "simd.h"

namespace mk {
namespace {

constexpr int kChunk = 12;
constexpr int kPanel = std::max(16, 2 * kLanes);  // value rows that share one pass over the keys
constexpr int kVecs = kPanel / kLanes;
constexpr int kReadTile = 6;    // kReadTile * kVecs accumulators fill AVX2's registers
constexpr int kUpdateTile = 4;  // divides every padded key size
constexpr int kMinChunkedTokens = 12;
constexpr int64_t kMinWorkPerThread = 1 << 16;  // state elements times tokens

// The inputs and outputs of value rows [first, first + rows) of one head.
struct Slab {
  const GatedDelta& a;
  int64_t b, hk, hv, first, rows;
  Tensor v = a.v.from_column(first), y = a.y.from_column(first);

  bool live(int64_t t) const { return a.mask.data == nullptr || *a.mask.row(b, t) != 0; }

  void read_direction(const Tensor& x, int64_t t, float scale, float* to) const {
    const int64_t padded = round_up(a.Dk, kLanes);
    x.read(b, t, hk, a.Dk, to);
    if (a.qk_l2norm) scale /= std::sqrt(dot(to, to, padded) + 1e-6f);
    if (scale == 1.0f) return;
    for (int64_t d = 0; d < a.Dk; ++d) to[d] *= scale;
  }

  // One gate, or Dk of them.
  void read_gates(int64_t t, float* to) const {
    const int64_t n = a.per_key ? a.Dk : 1;
    a.gamma.read(b, t, hv, n, to);
    if (a.log_decay) std::transform(to, to + n, to, [](float x) { return std::exp(x); });
  }

  float beta(int64_t t) const {
    float value;
    a.beta.read(b, t, hv, 1, &value);
    return value;
  }

  void read_state(int64_t row, float* to) const {
    if (a.state.data == nullptr) {
      std::fill_n(to, a.Dk, 0.0f);
    } else if (a.state.data != a.new_state.data || to != new_state(row)) {
      a.state.read(b, hv, first + row, a.Dk, to);
    }
  }

  float* new_state(int64_t row) const {
    return reinterpret_cast<float*>(a.new_state.row(b, hv, first + row));
  }

  void write_zeros(int64_t t) const { std::memset(y.row(b, t, hv), 0, rows * y.strides[3]); }

  [[gnu::always_inline]] void prefetch(int64_t t) const {
    a.q.prefetch(b, t, hk, a.Dk);
    a.k.prefetch(b, t, hk, a.Dk);
    a.gamma.prefetch(b, t, hv, a.per_key ? a.Dk : 1);
    v.prefetch(b, t, hv, rows);
    y.prefetch(b, t, hv, rows);
  }
};

struct Token {
  const float *q, *k, *gate;
  float beta;
};

// One token on R state rows at once, whose independent sums hide the latency of each other.
template <int R>
void step_rows(const Token& token, int64_t Dk, const char* from, int64_t from_stride, float* to,
               const float* v, float* y) {
  const auto [q, k, gate, beta] = token;
  const int64_t whole = Dk / kLanes * kLanes;
  const float* in[R];
  for (int r = 0; r < R; ++r) in[r] = reinterpret_cast<const float*>(from + r * from_stride);

  Vec recall[R] = {}, out[R] = {};
  for (int64_t d = 0; d < whole; d += kLanes) {
    const Vec key = load(k + d) * load(gate + d);
    MK_UNROLL
    for (int r = 0; r < R; ++r) recall[r] += load(in[r] + d) * key;
  }
  float delta[R];
  MK_UNROLL
  for (int r = 0; r < R; ++r) {
    float recalled = sum(recall[r]);
    for (int64_t d = whole; d < Dk; ++d) recalled += in[r][d] * (k[d] * gate[d]);
    delta[r] = beta * (v[r] - recalled);
  }
  for (int64_t d = 0; d < whole; d += kLanes) {
    const Vec query = load(q + d), key = load(k + d), decay = load(gate + d);
    MK_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec next = load(in[r] + d) * decay + delta[r] * key;
      store(to + r * Dk + d, next);
      out[r] += next * query;
    }
  }
  MK_UNROLL
  for (int r = 0; r < R; ++r) {
    float total = sum(out[r]);
    for (int64_t d = whole; d < Dk; ++d) {
      to[r * Dk + d] = in[r][d] * gate[d] + delta[r] * k[d];
      total += to[r * Dk + d] * q[d];
    }
    y[r] = total;
  }
}

void run_stepwise(const Slab& slab) {
  const GatedDelta& a = slab.a;
  const Rows scratch(5, std::max(a.Dk, slab.rows));
  float *q = scratch[0], *k = scratch[1], *gate = scratch[2], *v = scratch[3], *y = scratch[4];

  // The first token can read the caller's state where it lies, which saves a pass over it.
  bool unread = a.state.data != nullptr && a.state.dtype == Dtype::kFloat32 &&
                a.state.strides[3] == 4 && slab.live(0);
  if (!unread) {
    for (int64_t r = 0; r < slab.rows; ++r) slab.read_state(r, slab.new_state(r));
  }
  for (int64_t t = 0; t < a.T; ++t) {
    if (!slab.live(t)) {
      slab.write_zeros(t);
      continue;
    }
    slab.read_direction(a.q, t, a.scale, q);
    slab.read_direction(a.k, t, 1.0f, k);
    slab.read_gates(t, gate);
    if (!a.per_key) std::fill_n(gate + 1, a.Dk - 1, gate[0]);
    slab.v.read(slab.b, t, slab.hv, slab.rows, v);
    const Token token{q, k, gate, slab.beta(t)};
    const Tensor& source = std::exchange(unread, false) ? a.state : a.new_state;
    for (int64_t r = 0; r < slab.rows;) {
      const bool four = r + 4 <= slab.rows;
      (four ? step_rows<4> : step_rows<1>)(token, a.Dk, source.row(slab.b, slab.hv, slab.first + r),
                                           source.strides[2], slab.new_state(r), v + r, y + r);
      r += four ? 4 : 1;
    }
    slab.y.write(slab.b, t, slab.hv, slab.rows, y);
  }
}

// The state is held transposed, in panels of [Dk][kPanel] that each stay in L1 for a chunk.
class Chunked {
 public:
  explicit Chunked(const Slab& slab) : slab_(slab) {}

  void run() {
    load_state();
    for (int64_t t = 0; t < a_.T;) {
      for (count_ = 0; count_ < kChunk && t < a_.T; ++t) {
        if (slab_.live(t)) {
          tokens_[count_++] = t;
        } else {
          slab_.write_zeros(t);
        }
      }
      if (count_ > 0) run_chunk(t);
    }
    store_state();
  }

 private:
  float* panel(int64_t index) const { return state_[index * width_]; }

  void load_state() {
    if (a_.state.data == nullptr) return;
    for (int64_t r = 0; r < slab_.rows; ++r) {
      slab_.read_state(r, decay_[0]);
      for (int64_t d = 0; d < a_.Dk; ++d) panel(r / kPanel)[d * kPanel + r % kPanel] = decay_[0][d];
    }
  }

  void store_state() const {
    for (int64_t r = 0; r < slab_.rows; ++r) {
      float* to = slab_.new_state(r);
      for (int64_t d = 0; d < a_.Dk; ++d) to[d] = panel(r / kPanel)[d * kPanel + r % kPanel];
    }
  }

  void run_chunk(int64_t next_token) {
    for (int i = 0; i < count_; ++i) {
      slab_.read_direction(a_.k, tokens_[i], 1.0f, keys_[i]);
      slab_.read_direction(a_.q, tokens_[i], a_.scale, queries_[i]);
      slab_.read_gates(tokens_[i], gates_[i]);
      slab_.v.read(slab_.b, tokens_[i], slab_.hv, slab_.rows, values_[i]);
      beta_[i] = slab_.beta(tokens_[i]);
    }
    if (a_.per_key) {
      apply_key_decay();
    } else {
      apply_scalar_decay();
    }
    // Tokens lie pages apart, beyond the reach of hardware prefetchers.
    const int64_t ahead = std::min<int64_t>(kChunk, a_.T - next_token);
    for (int64_t p = 0; p < panels_; ++p) {
      for (int64_t i = ahead * p / panels_; i < ahead * (p + 1) / panels_; ++i) {
        slab_.prefetch(next_token + i);
      }
      read_panel(panel(p));
      solve(p * kPanel);
      update_panel(panel(p));
    }
    for (int i = 0; i < count_; ++i) {
      slab_.y.write(slab_.b, tokens_[i], slab_.hv, slab_.rows, values_[i]);
    }
  }

  // Both apply_ functions fill probes_, key_key_, query_key_ and decay_, and decay keys_.
  void apply_key_decay() {
    float* decay = decay_[0];
    std::fill_n(decay, width_, 1.0f);
    for (int t = 0; t < count_; ++t) {
      const float *k = keys_[t], *q = queries_[t], *gate = gates_[t];
      for (int64_t d = 0; d < width_; d += kLanes) {
        const Vec so_far = load(decay + d) * load(gate + d);
        store(decay + d, so_far);
        store(probes_[2 * t] + d, load(k + d) * so_far);
        store(probes_[2 * t + 1] + d, load(q + d) * so_far);
      }
      for (int s = 0; s < t; ++s) {
        float* earlier = keys_[s];
        Vec with_key{}, with_query{};
        for (int64_t d = 0; d < width_; d += kLanes) {
          const Vec decayed = load(earlier + d) * load(gate + d);
          store(earlier + d, decayed);
          with_key += decayed * load(k + d);
          with_query += decayed * load(q + d);
        }
        key_key_[t][s] = sum(with_key);
        query_key_[t][s] = sum(with_query);
      }
      query_key_[t][t] = dot(q, k, width_);
    }
  }

  void apply_scalar_decay() {
    float so_far = 1.0f, since[kChunk] = {};
    for (int t = 0; t < count_; ++t) {
      const float *k = keys_[t], *q = queries_[t];
      const float gate = gates_[t][0];
      so_far *= gate;
      for (float& decay : since) decay *= gate;
      since[t] = 1.0f;
      scale_row(k, so_far, probes_[2 * t]);
      scale_row(q, so_far, probes_[2 * t + 1]);
      for (int s = 0; s <= t; s += 4) {
        Vec with_key[4] = {}, with_query[4] = {};
        for (int64_t d = 0; d < width_; d += kLanes) {
          const Vec key = load(k + d), query = load(q + d);
          MK_UNROLL
          for (int j = 0; j < 4; ++j) {
            const Vec earlier = load(keys_[s + j] + d);
            with_key[j] += earlier * key;
            with_query[j] += earlier * query;
          }
        }
        MK_UNROLL
        for (int j = 0; j < 4; ++j) {
          key_key_[t][s + j] = sum(with_key[j]) * since[s + j];
          query_key_[t][s + j] = sum(with_query[j]) * since[s + j];
        }
      }
    }
    for (int s = 0; s < count_; ++s) scale_row(keys_[s], since[s], keys_[s]);
    std::fill_n(decay_[0], width_, so_far);
  }

  void scale_row(const float* from, float factor, float* to) const {
    for (int64_t d = 0, n = width_; d < n; d += kLanes) store(to + d, load(from + d) * factor);
  }

  // recalled_ = probes_ @ panel
  void read_panel(const float* state) {
    const int64_t width = width_;
    for (int first = 0; first < 2 * count_; first += kReadTile) {
      const float* probes = probes_[first];
      Vec total[kReadTile][kVecs] = {};
      _Pragma("GCC unroll 2")
      for (int64_t d = 0; d < width; ++d) {
        MK_UNROLL
        for (int r = 0; r < kReadTile; ++r) {
          MK_UNROLL
          for (int j = 0; j < kVecs; ++j) {
            total[r][j] += probes[r * width + d] * load(state + d * kPanel + j * kLanes);
          }
        }
      }
      MK_UNROLL
      for (int r = 0; r < kReadTile; ++r) {
        MK_UNROLL
        for (int j = 0; j < kVecs; ++j) recalled_[first + r][j] = total[r][j];
      }
    }
  }

  // Forward substitution for updates_. The outputs replace the values.
  void solve(int64_t column) {
    MK_UNROLL
    for (int t = 0; t < kChunk; ++t) {
      if (t >= count_) break;
      float* value = values_[t] + column;
      MK_UNROLL
      for (int j = 0; j < kVecs; ++j) {
        Vec error = load(value + j * kLanes) - recalled_[2 * t][j];
        Vec out = recalled_[2 * t + 1][j];
        MK_UNROLL
        for (int s = 0; s < t; ++s) {
          error -= key_key_[t][s] * updates_[s][j];
          out += query_key_[t][s] * updates_[s][j];
        }
        updates_[t][j] = error * beta_[t];
        store(value + j * kLanes, out + query_key_[t][t] * updates_[t][j]);
      }
    }
  }

  // panel = decay_ * panel + keys_^T @ updates_
  void update_panel(float* state) const {
    const int64_t width = width_;
    const int count = count_;
    const float *decay = decay_[0], *keys = keys_[0];
    for (int64_t d = 0; d < width; d += kUpdateTile, state += kUpdateTile * kPanel) {
      Vec next[kUpdateTile][kVecs];
      MK_UNROLL
      for (int r = 0; r < kUpdateTile; ++r) {
        MK_UNROLL
        for (int j = 0; j < kVecs; ++j) {
          next[r][j] = load(state + r * kPanel + j * kLanes) * decay[d + r];
        }
      }
      for (int t = 0; t < count; ++t) {
        MK_UNROLL
        for (int j = 0; j < kVecs; ++j) {
          const Vec update = in_register(updates_[t][j]);
          MK_UNROLL
          for (int r = 0; r < kUpdateTile; ++r) next[r][j] += keys[t * width + d + r] * update;
        }
      }
      MK_UNROLL
      for (int r = 0; r < kUpdateTile; ++r) {
        MK_UNROLL
        for (int j = 0; j < kVecs; ++j) store(state + r * kPanel + j * kLanes, next[r][j]);
      }
    }
  }

  const Slab& slab_;
  const GatedDelta& a_ = slab_.a;
  const int64_t panels_ = ceil_div(slab_.rows, kPanel);
  const Rows keys_{kChunk, a_.Dk}, queries_{kChunk, a_.Dk}, gates_{kChunk, a_.Dk};
  const int64_t width_ = keys_.stride();
  const Rows probes_{2 * kChunk, a_.Dk};  // D(0,t) k_t and D(0,t) q_t, interleaved
  const Rows decay_{1, a_.Dk};            // D(0,C)
  const Rows values_{kChunk, panels_* kPanel};
  const Rows state_{panels_ * width_, kPanel};
  int count_ = 0;
  int64_t tokens_[kChunk];
  float beta_[kChunk], key_key_[kChunk][kChunk], query_key_[kChunk][kChunk];
  Vec recalled_[2 * kChunk][kVecs], updates_[kChunk][kVecs];
};

}  // namespace
}  // namespace mk

bool mk_gated_delta(const mk::GatedDelta* args) {
  using namespace mk;
  const GatedDelta& a = *args;
  const int64_t heads = a.B * a.Hv;
  const int64_t work = heads * a.Dv * a.Dk * a.T;
  const int64_t threads = std::clamp<int64_t>(work / kMinWorkPerThread, 1, a.threads);
  // Splitting a head repeats its key products, so heads are split only to feed idle threads.
  const int64_t rows = round_up(ceil_div(a.Dv, ceil_div(threads, heads)), kPanel);
  const int64_t slabs = ceil_div(a.Dv, rows);
  a.y.prefer_huge_pages(a.B);

  return Pool::run(heads * slabs, threads, [&](int64_t task) {
    [[maybe_unused]] const FlushSubnormals flush;
    const int64_t head = task / slabs, hv = head % a.Hv, first = task % slabs * rows;
    const Slab slab{a, head / a.Hv, hv / (a.Hv / a.Hk), hv, first, std::min(rows, a.Dv - first)};
    if (a.T < kMinChunkedTokens) {
      run_stepwise(slab);
    } else {
      Chunked(slab).run();
    }
  });
}
