// Which keys a threadgroup reads. Each lane holds the range of one row.
#include "../basics.h"

namespace mk {

// The keys from `start` up to `stop`, which is left out.
struct Range {
  int start;
  int stop;
};

// What a query sees if only a window limits it. `later` counts the queries that follow it.
inline Range window_range(int keys, int later, int left, int right) {
  return Range{metal::max(keys - 1 - later - left, 0), keys - metal::max(later - right, 0)};
}

inline Range range_of_lane(Range own, int lane) {
  return Range{simd_shuffle(own.start, ushort(lane)), simd_shuffle(own.stop, ushort(lane))};
}

// A bit for each tile of eight rows, which is set if row `row` of that tile sees the key.
template <int Tiles>
MK_INLINE uint tiles_that_see(Range own, int row, int key) {
  const uint sees = own.start <= key && key < own.stop ? 1u : 0u;
  uint bits = 0;
  MK_UNROLL
  for (int r = 0; r < Tiles; ++r) bits |= simd_shuffle(sees, ushort(8 * r + row)) << r;
  return bits;
}

// From the first key that any row sees to the last.
inline Range hull_of(Range own) {
  const bool sees_any = own.start < own.stop;
  const int stop = simd_max(sees_any ? own.stop : 0);
  return Range{simd_min(sees_any ? own.start : stop), stop};
}

// The keys that all rows see. If there are none, it may stop before it starts.
inline Range common_of(Range own) { return Range{simd_max(own.start), simd_min(own.stop)}; }

// Every split but the last is made of whole blocks.
inline Range split_of(Range hull, int split, int splits, int block) {
  const int length = ((hull.stop - hull.start + splits - 1) / splits + block - 1) / block * block;
  return Range{hull.start + split * length,
               metal::min(hull.start + (split + 1) * length, hull.stop)};
}

// A bit for each of the eight keys from `first` on, which is set if any of the rows sees that key.
template <int RowCount>
MK_INLINE uint seen_by_any(Range own, int first) {
  const int start = metal::clamp(own.start - first, 0, 8);
  const int stop = metal::clamp(own.stop - first, start, 8);
  uint bits = (1u << stop) - (1u << start);
  MK_UNROLL
  for (ushort distance = 1; distance < RowCount; distance *= 2)
    bits |= simd_shuffle_xor(bits, distance);
  return bits;
}

}  // namespace mk
