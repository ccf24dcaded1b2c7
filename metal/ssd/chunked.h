// SSD in chunks of 8 tokens. `prepare` does all the work that needs no state, once for each chunk
// and head, in parallel. A scan then carries the state S through the chunks. With U = dt X, and
// D(s,t) the decay after token s through token t:
//
//   Y = D(0,t) C S^T + M U      S <- S D(0,8) + (D(s,8) U)^T B      M[t,s] = D(s,t) C_t . B_s
//
// Decays are only ever multiplied, so none can overflow. A token that is not live has dt = 0, so a
// live token's x, B and C may be read in its place.
#include "../blocks.h"
#include "../mamba/common.h"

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

}  // namespace mk
