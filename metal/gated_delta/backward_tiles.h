// Tiles of q and k with a chunk's decays applied, for the chunked backward kernels.
#include "../tiles.h"
#include "backward.h"
#include "chunked.h"

namespace mk {

// Channels [d, d + 8) of a record's [8][Width] decays, as load_rows or load_columns lays them out.
template <int Width, bool Transposed, typename Pointer>
inline Tile load_decays(Pointer decays, int d, Cell cell) {
  if (Width == 1) {
    return Transposed ? tile_of(decays[cell.column], decays[cell.column + 1])
                      : tile_of(decays[cell.row], decays[cell.row]);
  }
  return Transposed ? load_columns(decays + d, Width, kAllRows, cell)
                    : load_rows(decays + d, Width, kAllRows, cell);
}

// The same channels of q or k for the chunk at token `first`, times those decays.
template <int Width, bool Transposed, typename Pointer, typename Decays>
inline Tile load_decayed(Head head, Pointer x, Decays decays, int first, int d, uint live,
                         Cell cell) {
  const size_t at = head.key + first * head.key_step + d;
  const Tile raw = Transposed ? load_columns(x + at, head.key_step, live, cell)
                              : load_rows(x + at, head.key_step, live, cell);
  return times(raw, load_decays<Width, Transposed>(decays, d, cell));
}

}  // namespace mk
