// The chunked form takes two launches. `prepare` does all the work that needs no state, once for
// each chunk and head, in parallel. A scan then carries the state S through the chunks:
//
//   U = X (a V - b (E K) S^T)      Y = c (E Q) S^T + P U      S <- S D(0,C) + U^T (D(s,C) K)
//
// D(s,t) is the decay after token s through token t. a, b and c weigh rows: they hold beta, the
// scale and the norms of q and k, so q, k and v enter the products as they are stored. E is D(0,t)
// for per-key decay; a scalar D(0,t) is part of b and c. With n_t = beta_t / |k_t|^2 under
// qk_l2norm and else beta_t:
//
//   X = (I + A)^-1      A[t,s] = n_t k_t . D(s,t) k_s  (s < t)
//   P[t,s] = q_t . D(s,t) k_s  (s <= t), times the scale and q's inverse norm
//
// A token that is not live has a = b = 0 and no decay, so its row of U is zero, and a live token's
// q, k and v may be read in its place. A chunk without a live token has no record, and is skipped.
//
// A NaN or an infinity in a token may show in its own and later rows of X and P, on or below the
// diagonal. A scan keeps it out of earlier outputs as causal_tiles.h describes. It needs no such
// care for the state, which is spoiled by the end of the chunk either way.
#include "common.h"

namespace mk {

// Offsets within one chunk's record, which `prepare` writes and a scan reads. `Width` is Dk for
// per-key decay, and else 1. Per-key decays are stored already applied to K and Q, so that a scan
// reads one array for each product. `launches.py` allocates kSize floats a record.
template <int C, int Width, bool Backward = false>
struct Record {
  enum {
    kInverse = 0,                   // X, [C][C]
    kAttend = C * C,                // P, [C][C]
    kWeights = 2 * C * C,           // a, b and c, [C][3]
    kBefore = kWeights + 3 * C,     // D(0,t), or per key D(0,t) K, [C][Width]
    kAfter = kBefore + C * Width,   // D(s,C), or per key D(s,C) K, [C][Width]
    kQueries = kAfter + C * Width,  // per key only: D(0,t) Q, [C][Width]
    kWhole = Width == 1 ? kAfter - 1 : kQueries + C * Width,  // D(0,C), [Width]
    kErrors = Width == 1 ? kQueries : kWhole + Width,  // backward only: X' of the sweep, [C][C]
    kSize = kErrors + (Backward ? C * C : 0)
  };
};

}  // namespace mk
