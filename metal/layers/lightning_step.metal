// Lightning attention for a few tokens: S = exp(slope) S + v k^T and y = scale S q, with the norms
// and the RoPE before it and the gated norm after it.
//
// Grid: x lane, y simdgroup, z row and norm group. A threadgroup owns the `Heads` heads that one
// norm spans, and takes them `Together` at a time:
// 1. Each simdgroup norms and turns a query or a key, into threadgroup memory.
// 2. `Lanes` lanes take a row of a state through all tokens, and write its outputs to y.
// At the end each simdgroup norms and gates a token's outputs where they lie.
#include "../rowwise/heads.h"
#include "common.h"

namespace mk {

// A masked token leaves zeros, which change no state.
template <typename Channels>
MK_INLINE void share_head(Channels head, bool live, threadgroup float* to, uint lane) {
  MK_UNROLL
  for (int i = 0; i < Channels::kCount; ++i) {
    if (Channels::exists(i, lane)) to[Channels::channel(i, lane)] = live ? head.at[i] : 0.0f;
  }
}

// Adds a token to a row of the state, and gives that row's product with the query.
template <int Owned, int Lanes>
MK_INLINE float advance_row(thread float* S, float decay, float value,
                            const threadgroup float* query, const threadgroup float* key) {
  float q[Owned], k[Owned];
  load_fours<Owned, Lanes>(q, query);
  load_fours<Owned, Lanes>(k, key);
  MK_UNROLL
  for (int i = 0; i < Owned; ++i) S[i] = decay * S[i] + value * k[i];
  return shared_dot<Owned, Lanes>(S, q);
}

// y = rms_norm(y) * weight * sigmoid(z), over `Size` channels.
template <int Size, typename Element, typename Gate, typename Weight>
MK_INLINE void norm_in_place(device Element* y, Gate z, Weight weight, float eps, bool live,
                             uint lane) {
  float values[4], gates[4], weights[4], squares = 0.0f;
  for (uint c = 4 * lane; c < Size; c += 128) {
    load_floats<4>(values, y + c);
    MK_UNROLL
    for (int i = 0; i < 4; ++i) squares += values[i] * values[i];
  }
  const float factor = metal::precise::rsqrt(simd_sum(squares) / Size + eps);
  for (uint c = 4 * lane; c < Size; c += 128) {
    load_floats<4>(values, y + c);
    load_floats<4>(gates, z + c);
    load_floats<4>(weights, weight + c);
    MK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float gated = values[i] * factor * weights[i] * sigmoid(gates[i]);
      values[i] = live ? gated : 0.0f;
    }
    store_floats<4>(values, y + c);
  }
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
constexpr int Width = H * D, Norms = H / Heads, Owned = D / Lanes;
typedef mk::Head<D, Pairs, Traditional> Head;
threadgroup float queries_and_keys[Together * Tokens * 2 * D];  // by head, token, q or k, channel
const uint lane = thread_index_in_simdgroup, group = simdgroup_index_in_threadgroup;
const int tokens = Tokens == 1 ? 1 : T;
const mk::Row row = {thread_position_in_grid.z / Norms, tokens, flags};
const uint first_head = thread_position_in_grid.z % Norms * Heads, part = lane % Lanes;
const uint live = mk::unmasked_bits<Tokens>(row, mask, 0);

MK_NO_UNROLL
for (uint head = first_head; head < first_head + Heads; head += Together) {
  MK_NO_UNROLL
  for (uint task = group; task < uint(Together * tokens * 2); task += Groups) {
    const uint is_key = task % 2, t = task / 2 % tokens, h = head + task / 2 / tokens;
    const auto from = projected + mk::token_at(row, t, 3 * Width) + (is_key * Width + h * D);
    Head x = mk::load_head<Head>(mk::spaced(from, 1), lane);
    if (QNormed && !is_key)
      x = mk::normed_head<D, true>(x, mk::spaced(q_weight, 1), head_eps, lane);
    if (KNormed && is_key) x = mk::normed_head<D, true>(x, mk::spaced(k_weight, 1), head_eps, lane);
    const int position = positions[mk::token_at(row, t, 1)];
    x = mk::turned_head<false>(x, position, mk::spaced(rates, 1), mk::Exact{}, lane);
    mk::share_head(x, mk::has_bit(live, t), &queries_and_keys[task * D], lane);
  }
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);

  MK_NO_UNROLL
  for (uint turn = 0; turn < Together * D; turn += Groups * 32 / Lanes) {
    const uint own = turn + (group * 32 + lane) / Lanes, c = head * D + own;
    const size_t at = (size_t(row.index) * Width + c) * D + 4 * part;
    const float decay = metal::precise::exp(static_cast<float>(slopes[c / D]));
    float S[Owned] = {};
    if ((flags & mk::kStateGiven) != 0) mk::load_fours<Owned, Lanes>(S, state + at);
    MK_NO_UNROLL
    for (int t = 0; t < tokens; ++t) {
      const bool is_live = mk::has_bit(live, t);
      const float v =
          static_cast<float>(projected[mk::token_at(row, t, 3 * Width) + 2 * Width + c]);
      const auto query = &queries_and_keys[(own / D * tokens + t) * 2 * D + 4 * part];
      const float output = mk::advance_row<Owned, Lanes>(S, is_live ? decay : 1.0f,
                                                         is_live ? v : 0.0f, query, query + D);
      if (part == 0) y[mk::token_at(row, t, Width) + c] = static_cast<Element>(scale * output);
    }
    mk::store_fours<Owned, Lanes>(S, new_state + at);
  }
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}

threadgroup_barrier(metal::mem_flags::mem_device);
MK_NO_UNROLL
for (int t = group; t < tokens; t += Groups) {
  const size_t at = mk::token_at(row, t, Width) + first_head * D;
  const auto weights = norm_weight + first_head * D;
  mk::norm_in_place<Heads * D>(y + at, z + at, weights, eps, mk::has_bit(live, t), lane);
}
