// Products with a lower triangular tile that keep a NaN or an infinity out of earlier tokens.
//
// The zeros above the diagonal do not hide a later token, since zero times NaN is NaN. A scan
// multiplies as usual, and turns to `causal_multiply_add` only for a chunk that is not finite.
#include "tiles.h"

namespace mk {

// All lanes get the same answer. It is also true if a lane's sum overflows, which costs only time.
MK_INLINE bool has_non_finite(Tile tile) {
  return simd_any(!metal::isfinite(element(tile, 0) + element(tile, 1)));
}

// a @ b + c, for a lower triangular a. An entry of b that is not finite gives NaN in its column,
// from its own row on.
MK_INLINE Tile causal_multiply_add(Tile a, Tile b, Tile c, Cell cell) {
  const Tile faults = tile_of(metal::isfinite(element(b, 0)) ? 0.0f : 1.0f,
                              metal::isfinite(element(b, 1)) ? 0.0f : 1.0f);
  const Tile faults_so_far = multiply(lower(tile_of(1.0f, 1.0f), cell), faults);
  const Tile sums = multiply_add(a, finite_or_zero(b), c);
  return tile_of(element(faults_so_far, 0) == 0.0f ? element(sums, 0) : NAN,
                 element(faults_so_far, 1) == 0.0f ? element(sums, 1) : NAN);
}

}  // namespace mk
