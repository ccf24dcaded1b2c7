// A chunk of 16 tokens against a state in fragments. No load is guarded.
#include "../fragments.h"
#include "chunked.h"

namespace mk {

// Bits 0 and 8 say whether the tokens of a lane's two rows are live.
inline uint live_rows(Chunk chunk, Corner corner) { return chunk.live >> corner.row; }

// A lane's two rows of a chunk, with the stand-in for a token that is not live.
inline Rows rows_to_read(Chunk chunk, Corner corner) {
  const uint live = live_rows(chunk, corner);
  const int first = has_bit(live, 0) ? corner.row : chunk.stand_in;
  return Rows{first, has_bit(live, 8) ? corner.row - first + 8 : chunk.stand_in - first};
}

// Each row times its own weight. The weights lie `step` apart.
template <typename Weights>
MK_INLINE Fragment weighted(Fragment x, Weights weights, int step, Corner corner) {
  const auto own = weights + corner.row * step;
  const float upper = own[0], lower = own[8 * step];
  MK_UNROLL
  for (int i = 0; i < 8; ++i) x.at[i] *= i < 4 ? upper : lower;
  return x;
}

// Writes the rows of the tokens that exist, with zeros for those that are masked.
template <typename Element>
MK_INLINE void store_tokens(Fragment x, device Element* to, int step, Chunk chunk, Corner corner) {
  const uint live = live_rows(chunk, corner);
  MK_UNROLL
  for (int i = 0; i < 8; ++i) x.at[i] = has_bit(live, i < 4 ? 0 : 8) ? x.at[i] : 0.0f;
  device Element* own = to + (corner.row * step + corner.column);
  if (corner.row < chunk.count) store_run(load_run<4>(x.at), own);
  if (corner.row < chunk.count - 8) store_run(load_run<4>(x.at + 4), own + 8 * step);
}

// Threadgroup memory holds a chunk of q or k as [Dk / 32][16 tokens][32 channels], so that the
// lanes of a simdgroup read one stretch of it.
constant constexpr int kSharedPair = 16 * 32;

inline uint shared_channel(uint d) { return d / 32 * kSharedPair + d % 32; }

// The `Groups` simdgroups of a threadgroup copy a chunk there, with the stand-in for a token that
// is not live. `index` counts their threads, which take a token's runs in turn.
template <int Dk, int Groups, typename Pointer, typename Element>
MK_INLINE void share_chunk(Pointer from, int step, Chunk chunk, uint index,
                           threadgroup Element* to) {
  constexpr int Lanes = 2 * Groups, Length = widest_run(Dk / Lanes, 8);
  const int token = index / Lanes, channel = index % Lanes * Length;
  // The bound keeps a compiler from holding the token's bit in a register through the whole scan.
  const int row = token_to_read(chunk, metal::min(token, chunk.count - 1));
  const auto source = from + (row * step + channel);
  threadgroup Element* target = to + (token * 32 + shared_channel(channel));
  MK_UNROLL
  for (int d = 0; d < Dk; d += Lanes * Length) {
    MK_UNROLL
    for (int i = 0; i < Length; ++i) target[shared_channel(d) + i] = source[d + i];
  }
}

// Sixteen rows of a state, as pairs of fragments. `channels` is Dk as the kernel reads it from a
// shape, and keeps each pair's loads beside its product, as in `TiledState` of blocks.h.
template <int Dk>
struct PairedState {
  Pair at[(Dk + 31) / 32];
  int channels;
};

// Channels [d, d + 32) of a chunk, from threadgroup memory if it is `Shared`, or else from a
// record.
template <bool Shared, int Dk, typename Pointer>
MK_INLINE Pair load_channels(Pointer x, int d, Corner corner) {
  return load_pair<Dk, Shared ? kSharedPair : 32>(x, d, Shared ? 32 : Dk, own_rows(corner), corner);
}

// X S^T
template <bool Shared, int Dk, typename Pointer>
MK_INLINE Fragment read_state(const thread PairedState<Dk>& S, Pointer x, Corner corner) {
  Fragment total = {};
  MK_UNROLL
  for (int d = 0; d < Dk; d += 32) {
    if (d >= S.channels) continue;
    const Pair pair = load_channels<Shared, Dk>(x, d, corner);
    multiply_add<16, 32, false, true>(pair.at, S.at[d / 32].at, &total);
  }
  return total;
}

// c (E Q) S^T, the part of a chunk's outputs that comes from the state before it.
template <bool PerKey, typename Record, int Dk, typename Pointer, typename Shared>
MK_INLINE Fragment outputs_from_state(const thread PairedState<Dk>& S, Pointer record,
                                      Shared queries, Corner corner) {
  const Fragment read = PerKey ? read_state<false>(S, record + Record::kQueries, corner)
                               : read_state<true>(S, queries, corner);
  return weighted(read, record + Record::kWeights + 2, 3, corner);
}

// S += U^T X. The rows of U must be zero for tokens that are not live.
template <bool Shared, int Dk, typename Pointer>
MK_INLINE void add_to_state(thread PairedState<Dk>& S, Fragment U, Pointer x, Corner corner) {
  MK_UNROLL
  for (int d = 0; d < Dk; d += 32) {
    if (d >= S.channels) continue;
    const Pair pair = load_channels<Shared, Dk>(x, d, corner);
    multiply_add<32, 16, true, false>(&U, pair.at, S.at[d / 32].at);
  }
}

// S *= D(0,16), for either kind of decay.
template <bool PerKey, int Dk, typename Decays>
MK_INLINE void decay_state(thread PairedState<Dk>& S, Decays whole, Corner corner) {
  MK_UNROLL
  for (int d = 0; d < Dk; d += 32) {
    if (PerKey && d >= S.channels) continue;
    const Pair pair = S.at[d / 32];
    S.at[d / 32] = PerKey ? times(pair, load_pair<Dk>(whole, d, 0, own_rows(corner), corner))
                          : scaled(pair, whole[0]);
  }
}

}  // namespace mk
