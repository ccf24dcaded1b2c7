// 8x8 tiles on simdgroup_matrix. A lane holds two neighbours in one row.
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

MK_INLINE Tile tile_of(float first, float second) {
  Tile tile;
  tile.thread_elements()[0] = first;
  tile.thread_elements()[1] = second;
  return tile;
}

MK_INLINE float element(Tile tile, int index) { return tile.thread_elements()[index]; }

MK_INLINE Tile scaled(Tile tile, float first, float second) {
  return tile_of(element(tile, 0) * first, element(tile, 1) * second);
}

MK_INLINE Tile scaled(Tile tile, float factor) { return scaled(tile, factor, factor); }

MK_INLINE Tile times(Tile a, Tile b) { return scaled(a, element(b, 0), element(b, 1)); }

MK_INLINE Tile plus(Tile a, Tile b) {
  return tile_of(element(a, 0) + element(b, 0), element(a, 1) + element(b, 1));
}

// a @ b + c
MK_INLINE Tile multiply_add(Tile a, Tile b, Tile c) {
  Tile result;
  simdgroup_multiply_accumulate(result, a, b, c);
  return result;
}

MK_INLINE Tile multiply(Tile a, Tile b) { return multiply_add(a, b, tile_of(0.0f, 0.0f)); }

// Sums over the four lanes that share a row.
inline float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

inline ushort lane_of(int row, int column) {
  return ushort(((row & 4) << 2) | ((row & 3) << 1) | ((column & 4) << 1) | ((column & 2) >> 1));
}

// Hands every lane the entry at (row, column).
MK_INLINE float entry(Tile tile, int row, int column) {
  return simd_shuffle(element(tile, column & 1), lane_of(row, column));
}

MK_INLINE Tile transposed(Tile tile, Cell cell) {
  float picked[2];
  MK_UNROLL
  for (int i = 0; i < 2; ++i) {
    const ushort lane = lane_of(cell.column + i, cell.row);
    const float even = simd_shuffle(element(tile, 0), lane);
    const float odd = simd_shuffle(element(tile, 1), lane);
    picked[i] = (cell.row & 1) != 0 ? odd : even;
  }
  return tile_of(picked[0], picked[1]);
}

// With zeros above the diagonal.
MK_INLINE Tile lower(Tile tile, Cell cell) {
  return tile_of(cell.column <= cell.row ? element(tile, 0) : 0.0f,
                 cell.column < cell.row ? element(tile, 1) : 0.0f);
}

// Writes the first `rows` of eight rows that lie `step` apart.
MK_INLINE void store_rows(Tile tile, device float* to, size_t step, Cell cell, int rows = 8) {
  if (cell.row >= rows) return;
  to[cell.row * step + cell.column] = element(tile, 0);
  to[cell.row * step + cell.column + 1] = element(tile, 1);
}

}  // namespace mk
