// Where a Mamba-2 layer's projection holds its parts: z; then x, B and C; then dt.
#include "window.h"

namespace mk {

struct Mamba2Layout {
  Stream x, B, C;
  Columns dt;
};

template <uint H, uint P, uint G, uint N>
MK_INLINE Mamba2Layout mamba2_layout() {
  constexpr uint inner = H * P, all = inner + 2 * G * N, width = inner + all + H;
  return Mamba2Layout{Stream{in_one_block(width, inner), 0, all},
                      Stream{in_one_block(width, 2 * inner), inner, all},
                      Stream{in_one_block(width, 2 * inner + G * N), inner + G * N, all},
                      in_one_block(width, inner + all)};
}

}  // namespace mk
