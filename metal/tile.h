// A lane's part of an 8x8 tile: two neighbours in one row, as plain floats.
#include "basics.h"

namespace mk {

struct Tile {
  float at[2];
};

// The row and the first column that a lane holds.
struct Cell {
  int row;
  int column;
};

MK_INLINE Tile tile_of(float first, float second) { return Tile{{first, second}}; }

// Selecting, unlike indexing, keeps the tile in registers when `index` is not a constant.
MK_INLINE float element(Tile tile, int index) { return index == 0 ? tile.at[0] : tile.at[1]; }

}  // namespace mk
