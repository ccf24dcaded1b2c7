// The RMS norm and the RoPE of queries and keys. Every input is read by its strides.
//
// Grid: x lane, y head, with the keys' after the queries', z token. See heads.h for the lanes.
#include "heads.h"

namespace mk {

// MLX passes an array without axes as a number, and any other as a pointer.
MK_INLINE int offset_at(int offset, ulong) { return offset; }

template <typename Pointer>
MK_INLINE int offset_at(Pointer offsets, ulong index) {
  return offsets[index];
}

// One head of an array of [B][T][heads][D].
template <typename Pointer, typename Strides>
MK_INLINE Spaced<Pointer> head_in(Pointer x, Strides strides, uint b, uint t, uint h) {
  return spaced(x + (b * strides[0] + t * strides[1] + h * strides[2]), strides[3]);
}

template <typename Channels, typename Element>
MK_INLINE void store_head(Channels head, device Element* to, uint lane) {
  MK_UNROLL
  for (int i = 0; i < Channels::kCount; ++i) {
    const Element value = static_cast<Element>(head.at[i]);
    if (Channels::exists(i, lane)) to[Channels::channel(i, lane)] = value;
  }
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
typedef mk::Head<D, Pairs, Traditional> Head;
const uint lane = thread_index_in_simdgroup;
const uint b = thread_position_in_grid.z / T, t = thread_position_in_grid.z % T;
const bool is_query = thread_position_in_grid.y < uint(Hq);
const uint h = thread_position_in_grid.y - (is_query ? 0 : Hq);

Head head;
if (is_query) {
  head = mk::load_head<Head>(mk::head_in(q, q_strides, b, t, h), lane);
  head = mk::normed_head<D, QWeighted>(head, mk::spaced(q_weight, q_weight_strides[0]), eps, lane);
} else {
  head = mk::load_head<Head>(mk::head_in(k, k_strides, b, t, h), lane);
  head = mk::normed_head<D, KWeighted>(head, mk::spaced(k_weight, k_weight_strides[0]), eps, lane);
}

const int position = mk::offset_at(offset, ulong(b) * offset_step) + int(t);
const mk::Exact scale = {scale_high, scale_low};
head =
    mk::turned_head<HasPeriods>(head, position, mk::spaced(rates, rates_strides[0]), scale, lane);

if (is_query) {
  mk::store_head(head, new_q + ((size_t(b) * Hq + h) * T + t) * D, lane);
} else {
  mk::store_head(head, new_k + ((size_t(b) * Hk + h) * T + t) * D, lane);
}
