// A chunk of 16 tokens against 16 value rows and 32 key channels of the state. No load is guarded.
//
// Every slab has the value rows as its rows, and so each product's result is the next one's left
// operand. Rows and channels are dealt out so that a lane's elements are neighbours in memory: its
// two rows are value rows 2 g and 2 g + 1, and column c of the state's slab j is channel 4 c + j.
#include "../../../metal/gated_delta/chunked.h"
#include "../mma.h"

namespace mk {

struct Lane {
  int g, t;  // as in mma.h
  // The first of its 8 channels in the state, and of its 4 in the right operand of the update. If
  // the head ends before them, they are 0 and not real.
  int held, added;
  bool holds_real, adds_real;
};

template <int Dk>
inline Lane lane_in_warp(int lane, int warp) {
  const int g = lane / 4, t = lane % 4, held = 32 * warp + 8 * t, added = 32 * warp + 4 * g;
  const bool holds_real = Dk % 32 == 0 || held < Dk, adds_real = Dk % 32 == 0 || added < Dk;
  return Lane{g, t, holds_real ? held : 0, adds_real ? added : 0, holds_real, adds_real};
}

struct State {
  Slab at[4];
};

// One number for each value row and token. Slab i has tokens 8 i to 8 i + 7.
struct Signal {
  Slab at[2];
};

// The token of element e of a signal's slab i.
inline int token_of(Lane lane, int i, int e) { return 8 * i + 2 * lane.t + e % 2; }

// `rows` points to the first of the 16.
template <int Dk>
MK_INLINE State load_state(const float* rows, Lane lane) {
  State S;
  MK_UNROLL
  for (int r = 0; r < 2; ++r) {
    const Run<8> run = load_run<8>(rows + ((2 * lane.g + r) * Dk + lane.held));
    MK_UNROLL
    for (int c = 0; c < 8; ++c) S.at[c % 4].at[2 * r + c / 4] = lane.holds_real ? run.at[c] : 0.0f;
  }
  return S;
}

template <int Dk>
MK_INLINE void store_state(State S, float* rows, Lane lane) {
  MK_UNROLL
  for (int r = 0; r < 2; ++r) {
    Run<8> run;
    MK_UNROLL
    for (int c = 0; c < 8; ++c) run.at[c] = S.at[c % 4].at[2 * r + c / 4];
    if (lane.holds_real) store_run(run, rows + ((2 * lane.g + r) * Dk + lane.held));
  }
}

// Channels of one token, as operands. Those of 16 bits need no rounding.
template <int Count, typename Element>
MK_INLINE Run<Count> load_operands(const Element* from) {
  Run<Count> run = load_run<Count>(from);
  MK_UNROLL
  for (int c = 0; c < Count; ++c) run.at[c] = sizeof(Element) == 2 ? run.at[c] : rounded(run.at[c]);
  return run;
}

// This warp's share of S X^T, for the chunk X whose tokens lie `step` apart.
template <typename Element>
MK_INLINE Signal read_state(State S, const Element* x, int step, Chunk chunk, Lane lane) {
  Signal read = {};
  MK_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int token = token_to_read(chunk, 8 * i + lane.g);
    const Run<8> run = load_operands<8>(x + (token * step + lane.held));
    MK_UNROLL
    for (int j = 0; j < 4; ++j) {
      read.at[i] = multiply_add(rounded(S.at[j]), Column{run.at[j], run.at[4 + j]}, read.at[i]);
    }
  }
  return read;
}

// A chunk of keys, as the right operands of the update: [slab of tokens][slab of the state].
struct Keys {
  Column at[2][4];
};

template <typename Element>
MK_INLINE Keys load_keys(const Element* k, int step, Chunk chunk, Lane lane) {
  Keys keys;
  MK_UNROLL
  for (int i = 0; i < 2; ++i) {
    const auto own = k + lane.added;
    const Run<4> upper = load_operands<4>(own + token_to_read(chunk, token_of(lane, i, 0)) * step);
    const Run<4> lower = load_operands<4>(own + token_to_read(chunk, token_of(lane, i, 1)) * step);
    MK_UNROLL
    for (int j = 0; j < 4; ++j) {
      keys.at[i][j] = lane.adds_real ? Column{upper.at[j], lower.at[j]} : Column{};
    }
  }
  return keys;
}

// S D(0,16) + U K. U must be zero for tokens that are not live. The decayed state is added outside
// the tensor cores, which round their sums towards zero.
MK_INLINE State updated(State S, Run<8> decays, Signal U, Keys keys) {
  MK_UNROLL
  for (int j = 0; j < 4; ++j) {
    Slab added = multiply_add(rounded(U.at[0]), keys.at[0][j], Slab{});
    added = multiply_add(rounded(U.at[1]), keys.at[1][j], added);
    MK_UNROLL
    for (int e = 0; e < 4; ++e) {
      S.at[j].at[e] = S.at[j].at[e] * decays.at[e % 2 * 4 + j] + added.at[e];
    }
  }
  return S;
}

template <typename Element>
MK_INLINE Signal load_values(const Element* v, int step, Chunk chunk, Lane lane) {
  Signal values;
  MK_UNROLL
  for (int n = 0; n < 4; ++n) {
    const int i = n / 2, e = n % 2, token = token_to_read(chunk, token_of(lane, i, e));
    const Run<2> run = load_run<2>(v + (token * step + 2 * lane.g));
    values.at[i].at[e] = run.at[0];
    values.at[i].at[2 + e] = run.at[1];
  }
  return values;
}

// Writes slab i's tokens that exist, with zeros for those that are masked.
template <typename Element>
MK_INLINE void store_outputs(Slab outputs, int i, Element* y, int step, Chunk chunk, Lane lane) {
  MK_UNROLL
  for (int e = 0; e < 2; ++e) {
    const int token = token_of(lane, i, e);
    const bool is_live = has_bit(chunk.live, token);
    const Run<2> run = {{is_live ? outputs.at[e] : 0.0f, is_live ? outputs.at[2 + e] : 0.0f}};
    if (token < chunk.count) store_run(run, y + (token * step + 2 * lane.g));
  }
}

// A weight for each of the 16 tokens, from where they lie `step` apart.
MK_INLINE Signal load_weights(const float* weights, int step, Lane lane) {
  Signal spread;
  MK_UNROLL
  for (int n = 0; n < 8; ++n) {
    spread.at[n / 4].at[n % 4] = weights[token_of(lane, n / 4, n % 4) * step];
  }
  return spread;
}

MK_INLINE Signal times(Signal a, Signal b) {
  MK_UNROLL
  for (int n = 0; n < 8; ++n) a.at[n / 4].at[n % 4] *= b.at[n / 4].at[n % 4];
  return a;
}

MK_INLINE Signal minus(Signal a, Signal b) {
  MK_UNROLL
  for (int n = 0; n < 8; ++n) a.at[n / 4].at[n % 4] -= b.at[n / 4].at[n % 4];
  return a;
}

// A lower triangular matrix M of [token][token]. Its tile (i, j) with j <= i is entry i + j.
struct Triangle {
  Column at[3];
};

MK_INLINE Triangle load_triangle(const float* matrix, Lane lane) {
  Triangle triangle;
  MK_UNROLL
  for (int n = 0; n < 3; ++n) {
    const int row = 8 * ((n + 1) / 2) + lane.g;
    const Run<2> run = load_run<2>(matrix + (16 * row + token_of(lane, n / 2, 0)));
    triangle.at[n] = Column{run.at[0], run.at[1]};
  }
  return triangle;
}

// Slab i of x M^T + c.
MK_INLINE Slab mix_tokens(Signal x, Triangle M, int i, Slab c) {
  MK_UNROLL
  for (int j = 0; j <= i; ++j) c = precise_multiply_add(x.at[j], M.at[i + j], c);
  return c;
}

// All lanes get the same answer. It is also true if a lane's sum overflows, which costs only time.
MK_INLINE bool has_non_finite(Signal x) {
  float total = x.at[0].at[0];
  MK_UNROLL
  for (int n = 1; n < 8; ++n) total += x.at[n / 4].at[n % 4];
  return simd_any(!metal::isfinite(total));
}

// The triangle whose product with a signal is the running sum over tokens.
MK_INLINE Triangle triangle_of_ones(Lane lane) {
  const Column diagonal = {2 * lane.t <= lane.g ? 1.0f : 0.0f, 2 * lane.t < lane.g ? 1.0f : 0.0f};
  return Triangle{{diagonal, Column{1.0f, 1.0f}, diagonal}};
}

// As `mix_tokens`, but an entry of x that is not finite gives NaN only from its own token on. See
// Metal's causal_tiles.h.
MK_INLINE Slab mix_tokens_causally(Signal x, Triangle M, int i, Slab c, Lane lane) {
  Signal faults;
  MK_UNROLL
  for (int n = 0; n < 8; ++n) {
    const float value = x.at[n / 4].at[n % 4];
    faults.at[n / 4].at[n % 4] = metal::isfinite(value) ? 0.0f : 1.0f;
    x.at[n / 4].at[n % 4] = finite_or_zero(value);
  }
  const Slab faults_so_far = mix_tokens(faults, triangle_of_ones(lane), i, Slab{});
  const float nan = __uint_as_float(0x7fc00000u);
  Slab sums = mix_tokens(x, M, i, c);
  MK_UNROLL
  for (int e = 0; e < 4; ++e) sums.at[e] = faults_so_far.at[e] == 0.0f ? sums.at[e] : nan;
  return sums;
}

// Shared memory holds each warp's share of a signal, as [element][lane].
constexpr int kSignalSize = 8 * 32;

MK_INLINE void post(Signal share, float* to) {
  MK_UNROLL
  for (int n = 0; n < 8; ++n) to[32 * n] = share.at[n / 4].at[n % 4];
}

template <int Warps>
MK_INLINE Signal total_of(const float* shares) {
  Signal total = {};
  MK_UNROLL
  for (int n = 0; n < 8 * Warps; ++n) total.at[n / 4 % 2].at[n % 4] += shares[32 * n];
  return total;
}

MK_INLINE void prefetch(const void* address) { asm("prefetch.global.L1 [%0];" : : "l"(address)); }

}  // namespace mk
