// Where a sequence's tokens lie, for every op.
//
// A sequence is a batch row, or a packed part of the only row. Tokens are counted across them all.
// To give the states at some stops, each row is cut there into `pieces` packed sequences, and a
// forward kernel carries its state from one piece to the next.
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

template <typename Result = Place, typename Offsets>
inline Result place_at(int T, Offsets offsets, int flags, uint heads, uint sequence, uint h) {
  Result place;
  place.flags = flags;
  place.sequence = sequence;
  place.h = h;
  place.heads = heads;
  place.token = first_token(T, offsets, flags, place.sequence);
  place.tokens = int(first_token(T, offsets, flags, place.sequence + 1) - place.token);
  return place;
}

// `index` counts the heads of all sequences.
template <typename Result = Place, typename Offsets>
inline Result place_of(int T, Offsets offsets, int flags, uint heads, uint index) {
  return place_at<Result>(T, offsets, flags, heads, index / heads, index % heads);
}

// Where a head's state of `size` floats goes after its piece: to `last` if that ends the row, and
// else to `stopped`, which is [row][pieces - 1][head].
template <typename Where>
inline device float* state_after(Where place, uint pieces, device float* last,
                                 device float* stopped, size_t size) {
  const uint row = place.sequence / pieces;
  const bool ends_row = place.sequence % pieces == pieces - 1;
  const size_t entry = ends_row ? row : place.sequence - row;
  return (ends_row ? last : stopped) + (entry * place.heads + place.h) * size;
}

// Where a head finds its part of each token in one array. A kernel forms one 64-bit pointer for a
// chunk of tokens, and counts from there in 32 bits. `MAX_TOKEN_SIZE` in sequence.py allows that.
struct Track {
  size_t start;
  int step;
};

inline size_t offset_of(Track track, int t) {
  return track.start + size_t(uint(t)) * uint(track.step);
}

// The track of an array of [tokens][heads][size].
template <typename Where>
inline Track by_head(Where place, int size) {
  return Track{(place.token * place.heads + place.h) * size, int(place.heads) * size};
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

// The same for head `h` of a slot. What it says of tokens does not depend on the head.
template <int Length, typename Offsets>
inline Slot slot_at(int T, Offsets offsets, int flags, int sequences, uint heads, uint slot,
                    uint h) {
  Slot found = slot_of<Length>(T, offsets, flags, sequences, 1, slot);
  found.place.heads = heads;
  found.place.h = h;
  return found;
}

template <typename Where, typename Mask>
inline bool is_live(Where place, Mask mask, int t) {
  return t < place.tokens && (!has(place, kHasMask) || mask[place.token + t]);
}

// Up to 32 consecutive tokens of a sequence. A token is live if it exists and is not masked.
struct Chunk {
  int count;     // how many exist
  uint live;     // a bit for each
  int stand_in;  // the first live one if there is any, and else 0
};

template <int Length, typename Where, typename Mask>
MK_INLINE Chunk chunk_at(Where place, Mask mask, int first) {
  const int count = metal::min(Length, place.tokens - first);
  if (count <= 0) return Chunk{0, 0, 0};
  Chunk chunk = {count, ~0u >> (32 - count), 0};
  if (!has(place, kHasMask)) return chunk;
  const auto shown = mask + (place.token + first);
  MK_UNROLL
  for (int i = Length - 1; i >= 0; --i) {
    const int token = metal::min(i, count - 1);
    const bool is_shown = shown[token];
    chunk.live &= ~(uint(!is_shown) << i);
    chunk.stand_in = is_shown ? token : chunk.stand_in;
  }
  return chunk;
}

// The token to read for token i, so that no load needs a guard: itself, or else the stand-in. If
// the chunk has a live token, this keeps a masked NaN out, and a weight of zero undoes the read.
// It does not undo a NaN in the stand-in, but no live token comes before that one.
inline int token_to_read(Chunk chunk, int i) { return has_bit(chunk.live, i) ? i : chunk.stand_in; }

// Token i of a chunk whose tokens lie `step` apart, or `otherwise` if it is not live.
template <typename Pointer>
inline float read_live(Pointer from, int step, Chunk chunk, int i, float otherwise = 0.0f) {
  const float value = static_cast<float>(from[token_to_read(chunk, i) * step]);
  return has_bit(chunk.live, i) ? value : otherwise;
}

// Whether a sweep enters a segment of `Length` as it reaches tokens [first, first + count).
template <int Length, bool Reverse, typename Where>
inline bool enters_segment(Where place, int first, int count) {
  if (!Reverse) return first % Length == 0;
  return (first + count) % Length == 0 || first + count >= place.tokens;
}

}  // namespace mk
