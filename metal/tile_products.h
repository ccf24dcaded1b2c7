// 8x8 tiles on simdgroup_matrix: which lane holds what, and their product.
#include "basics.h"
#include <metal_simdgroup_matrix>

namespace mk {

typedef metal::simdgroup_matrix<float, 8, 8> Tile;

// The row and the first column that a lane holds.
struct Cell {
  int row;
  int column;
};

inline Cell tile_cell(uint lane) {
  return Cell{int(((lane >> 2) & 4) | ((lane >> 1) & 3)),
              int(((lane >> 1) & 4) | ((lane << 1) & 2))};
}

inline ushort lane_of(int row, int column) {
  return ushort(((row & 4) << 2) | ((row & 3) << 1) | ((column & 4) << 1) | ((column & 2) >> 1));
}

MK_INLINE Tile tile_of(float first, float second) {
  Tile tile;
  tile.thread_elements()[0] = first;
  tile.thread_elements()[1] = second;
  return tile;
}

MK_INLINE float element(Tile tile, int index) { return tile.thread_elements()[index]; }

// a @ b + c
MK_INLINE Tile multiply_add(Tile a, Tile b, Tile c) {
  Tile result;
  simdgroup_multiply_accumulate(result, a, b, c);
  return result;
}

// Sums over the four lanes that share a row.
inline float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

}  // namespace mk
