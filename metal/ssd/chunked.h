// SSD in chunks of 8 tokens. `prepare` does all the work that needs no state, once for each chunk
// and head, in parallel. A scan then carries the state S through the chunks. With U = dt X, and
// D(s,t) the decay after token s through token t:
//
//   Y = D(0,t) C S^T + M U      S <- S D(0,8) + (D(s,8) U)^T B      M[t,s] = D(s,t) C_t . B_s
//
// Decays are only ever multiplied, so none can overflow.
#include "../mamba/common.h"
#include "../tiles.h"

namespace mk {

// Offsets within one chunk's record. `launches.py` allocates kSize floats a record.
struct Record {
  enum {
    kAttend = 0,    // M, [8][8]
    kBetween = 64,  // D(s,t), [8][8], and zero where s > t
    kBefore = 128,  // D(0,t)
    kWhole = 135,   // D(0,8), the last of kBefore
    kAfter = 136,   // D(s,8)
    kStep = 144,    // dt
    kSize = 152
  };
};

// The backward pass keeps a state, and a state's gradient, once in this many tokens.
constant constexpr int kSegment = 64;

// Where a head finds x, y and what is shaped like them: at `start + t * step` for token t.
inline Projection values_of(Place place, size_t P) {
  return Projection{(place.token * place.heads + place.h) * P, place.heads * P};
}

// Channels [d, d + 8) of the chunk at token `first`: tokens down the rows or, Transposed, across.
template <bool Transposed, typename Pointer>
inline Tile load_chunk(Pointer from, Projection where, int first, size_t d, uint live, Cell cell) {
  const size_t at = where.start + first * where.step + d;
  return Transposed ? load_columns(from + at, where.step, live, cell)
                    : load_rows(from + at, where.step, live, cell);
}

}  // namespace mk
