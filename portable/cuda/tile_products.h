// Takes the place of Metal's file of this name: 8x8 tiles on tensor cores, to about 20 bits.
#include "../../metal/tile.h"
#include "mma.h"

namespace mk {

inline Cell tile_cell(uint lane) { return Cell{int(lane / 4), int(lane % 4 * 2)}; }

inline ushort lane_of(int row, int column) { return ushort(4 * row + column / 2); }

// A tile as a right operand. In each shuffle, even and odd rows hand over different columns.
MK_INLINE Column column_of_tile(Tile tile) {
  const Cell cell = tile_cell(threadIdx.x);
  const int odd = cell.row & 1;
  const float first = simd_shuffle(element(tile, odd), lane_of(cell.column + odd, cell.row));
  const float second =
      simd_shuffle(element(tile, 1 - odd), lane_of(cell.column + 1 - odd, cell.row));
  return odd == 0 ? Column{first, second} : Column{second, first};
}

// a @ b + c. The low parts of a ride in the eight rows of the product that a tile leaves free.
MK_INLINE Tile multiply_add(Tile a, Tile b, Tile c) {
  const Column right = column_of_tile(b);
  const Slab left = {
      {high_part(a.at[0]), high_part(a.at[1]), low_part(a.at[0]), low_part(a.at[1])}};
  Slab sums = multiply_add(left, Column{low_part(right.upper), low_part(right.lower)}, Slab{});
  sums = multiply_add(left, Column{high_part(right.upper), high_part(right.lower)}, sums);
  return tile_of(c.at[0] + (sums.at[0] + sums.at[2]), c.at[1] + (sums.at[1] + sums.at[3]));
}

// Sums over the four lanes that share a row.
inline float row_sum(float x) { return group_sum<4>(x); }

}  // namespace mk
