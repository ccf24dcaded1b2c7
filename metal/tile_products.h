// 8x8 tiles on simdgroup_matrix: which lane holds what, and their product.
#include "tile.h"
#include <metal_simdgroup_matrix>

namespace mk {

inline Cell tile_cell(uint lane) {
  return Cell{int(((lane >> 2) & 4) | ((lane >> 1) & 3)),
              int(((lane >> 1) & 4) | ((lane << 1) & 2))};
}

inline ushort lane_of(int row, int column) {
  return ushort(((row & 4) << 2) | ((row & 3) << 1) | ((column & 4) << 1) | ((column & 2) >> 1));
}

// a @ b + c. A simdgroup_matrix may be as large as all its 64 elements until the compiler shrinks
// it, so none lives longer than this instruction.
MK_INLINE Tile multiply_add(Tile a, Tile b, Tile c) {
  metal::simdgroup_matrix<float, 8, 8> left, right, addend, result;
  MK_UNROLL
  for (int i = 0; i < 2; ++i) {
    left.thread_elements()[i] = a.at[i];
    right.thread_elements()[i] = b.at[i];
    addend.thread_elements()[i] = c.at[i];
  }
  simdgroup_multiply_accumulate(result, left, right, addend);
  return tile_of(result.thread_elements()[0], result.thread_elements()[1]);
}

// Sums over the four lanes that share a row.
inline float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

}  // namespace mk
