// Arithmetic on 8x8 tiles.
#include "tile_products.h"

namespace mk {

MK_INLINE Tile scaled(Tile tile, float first, float second) {
  return tile_of(element(tile, 0) * first, element(tile, 1) * second);
}

MK_INLINE Tile scaled(Tile tile, float factor) { return scaled(tile, factor, factor); }

MK_INLINE Tile times(Tile a, Tile b) { return scaled(a, element(b, 0), element(b, 1)); }

MK_INLINE Tile plus(Tile a, Tile b) {
  return tile_of(element(a, 0) + element(b, 0), element(a, 1) + element(b, 1));
}

MK_INLINE Tile multiply(Tile a, Tile b) { return multiply_add(a, b, tile_of(0.0f, 0.0f)); }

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

MK_INLINE Tile finite_or_zero(Tile tile) {
  return tile_of(finite_or_zero(element(tile, 0)), finite_or_zero(element(tile, 1)));
}

// Writes the first `rows` of eight rows that lie `step` apart.
MK_INLINE void store_rows(Tile tile, device float* to, size_t step, Cell cell, int rows = 8) {
  if (cell.row >= rows) return;
  to[cell.row * step + cell.column] = element(tile, 0);
  to[cell.row * step + cell.column + 1] = element(tile, 1);
}

}  // namespace mk
