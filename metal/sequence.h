// Where a sequence's tokens lie, for every op.
//
// A sequence is a batch row, or a packed part of the only row. Tokens are counted across them all.
#include "basics.h"

namespace mk {

// Bits of the `flags` input. They are read at run time, so they cost no further compile.
constant constexpr int kHasState = 1;
constant constexpr int kHasMask = 2;
constant constexpr int kPacked = 4;
constant constexpr int kFirstOwnFlag = 8;

// One head of one sequence. The functions below take any struct with these fields.
struct Place {
  int tokens;
  int flags;
  uint sequence, h, heads;
  size_t token;  // the first
};

template <typename Offsets>
inline size_t first_token(int T, Offsets offsets, int flags, uint sequence) {
  return (flags & kPacked) != 0 ? size_t(offsets[sequence]) : size_t(sequence) * T;
}

// `index` counts the heads of all sequences.
template <typename Result = Place, typename Offsets>
inline Result place_of(int T, Offsets offsets, int flags, uint heads, uint index) {
  Result place;
  place.flags = flags;
  place.sequence = index / heads;
  place.h = index % heads;
  place.heads = heads;
  place.token = first_token(T, offsets, flags, place.sequence);
  place.tokens = int(first_token(T, offsets, flags, place.sequence + 1) - place.token);
  return place;
}

template <typename Where>
inline bool has(Where place, int flag) {
  return (place.flags & flag) != 0;
}

// Scratch for spans of `Length` tokens is laid out as [slot][head]. A sequence's spans start at
// slot token / Length + sequence, which needs no running sum and leaves at most one slot unused.
template <int Length, typename Where>
inline size_t span_index(Where place, int t) {
  return (place.token / Length + place.sequence + t / Length) * place.heads + place.h;
}

struct Slot {
  Place place;
  int first;  // at or past place.tokens in an unused slot
};

// The inverse of span_index.
template <int Length, typename Offsets>
inline Slot slot_of(int T, Offsets offsets, int flags, int sequences, uint heads, uint index) {
  const uint slot = index / heads;
  uint low = 0, high = sequences;
  while (high - low > 1) {
    const uint middle = (low + high) / 2;
    const bool reached = first_token(T, offsets, flags, middle) / Length + middle <= slot;
    low = reached ? middle : low;
    high = reached ? high : middle;
  }
  const Place place = place_of(T, offsets, flags, heads, low * heads + index % heads);
  return Slot{place, int(slot - (place.token / Length + low)) * Length};
}

template <typename Where, typename Mask>
inline bool is_live(Where place, Mask mask, int t) {
  return t < place.tokens && (!has(place, kHasMask) || mask[place.token + t]);
}

// Bit i is set if token `first + i` exists and is not masked.
template <int Count, typename Where, typename Mask>
inline uint live_bits(Where place, Mask mask, int first) {
  uint bits = 0;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) bits |= uint(is_live(place, mask, first + i)) << i;
  return bits;
}

// Whether a sweep enters a segment of `Length` as it reaches tokens [first, first + count).
template <int Length, bool Reverse, typename Where>
inline bool enters_segment(Where place, int first, int count) {
  if (!Reverse) return first % Length == 0;
  return (first + count) % Length == 0 || first + count >= place.tokens;
}

}  // namespace mk
