// What the layers' kernels share: where a row's tokens lie, and how lanes divide a row of a state.
#include "../basics.h"

namespace mk {

// Bits of the `flags` input. They are read at run time, so they cost no further compile.
constant constexpr int kWindowGiven = 1;
constant constexpr int kStateGiven = 2;
constant constexpr int kMaskGiven = 4;

// One row of the batch.
struct Row {
  uint index;
  int tokens;
  int flags;
};

// The offset of token t in an array of [B][T][width].
MK_INLINE size_t token_at(Row row, int t, uint width) {
  return (size_t(row.index) * row.tokens + t) * width;
}

// Without a mask, the first element of its placeholder is read and ignored.
template <typename Mask>
MK_INLINE bool is_unmasked(Row row, Mask mask, int t) {
  const bool given = (row.flags & kMaskGiven) != 0;
  const bool stored = mask[given ? token_at(row, t, 1) : 0];
  return stored || !given;
}

// Bit i is set if token `first + i` exists and is not masked.
template <int Count, typename Mask>
MK_INLINE uint unmasked_bits(Row row, Mask mask, int first) {
  uint bits = 0;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) {
    const bool unmasked = is_unmasked(row, mask, metal::min(first + i, row.tokens - 1));
    bits |= uint(unmasked && first + i < row.tokens) << i;
  }
  return bits;
}

// Where a projection of `width` columns holds one of its parts: from `start` on, in blocks of
// `size` channels that lie `stride` apart.
struct Columns {
  uint width, start, size, stride;
};

MK_INLINE Columns in_one_block(uint width, uint start) { return Columns{width, start, width, 0}; }

// The offset of token t's channel c.
MK_INLINE size_t element_at(Row row, int t, Columns where, uint c) {
  return token_at(row, t, where.width) +
         (where.start + c / where.size * where.stride + c % where.size);
}

template <int Count, typename Pointer>
MK_INLINE void load_floats(thread float* to, Pointer from) {
  MK_UNROLL
  for (int i = 0; i < Count; ++i) to[i] = static_cast<float>(from[i]);
}

template <int Count, typename Element>
MK_INLINE void store_floats(const thread float* from, device Element* to) {
  MK_UNROLL
  for (int i = 0; i < Count; ++i) to[i] = static_cast<Element>(from[i]);
}

// `Lanes` lanes share a row of a state, and take its runs of four elements in turn. So each load
// is wide, and together they read one stretch of memory. `row` points to this lane's first run.
template <int Owned, int Lanes, typename Pointer>
MK_INLINE void load_fours(thread float* to, Pointer row) {
  MK_UNROLL
  for (int i = 0; i < Owned; i += 4) load_floats<4>(to + i, row + i * Lanes);
}

template <int Owned, int Lanes>
MK_INLINE void store_fours(const thread float* from, device float* row) {
  MK_UNROLL
  for (int i = 0; i < Owned; i += 4) store_floats<4>(from + i, row + i * Lanes);
}

// The dot product of two rows that `Lanes` lanes share.
template <int Owned, int Lanes>
MK_INLINE float shared_dot(const thread float* a, const thread float* b) {
  float total = 0.0f;
  MK_UNROLL
  for (int i = 0; i < Owned; ++i) total += a[i] * b[i];
  return group_sum<Lanes>(total);
}

MK_INLINE float softplus(float x) {
  return (x > 0.0f ? x : 0.0f) + log1p(metal::precise::exp(-metal::abs(x)));
}

// Comparing, unlike `clamp`, keeps a NaN.
MK_INLINE float limited(float x, float low, float high) {
  return x < low ? low : x > high ? high : x;
}

template <typename Pointer>
MK_INLINE float decay_rate(Pointer A_log, uint index) {
  return -metal::precise::exp(static_cast<float>(A_log[index]));
}

}  // namespace mk
