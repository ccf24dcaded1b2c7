// The sequential backward pass. Its inputs are float32, and zero at masked tokens: the time step
// dt, u = dt x, and g, the gradient of C . h. With a = exp(dt A) and H the gradient of h:
//
//   H += g C      dC = g h      dB = H u      du = H . B      d(dt A) = H a h_(t-1)      H *= a
//
// Two sweeps keep h at the start, and H at the end, of every segment. All spans are then replayed
// in parallel, with no atomic.
#include "common.h"

namespace mk {

constant constexpr int kSegment = 32;
constant constexpr int kSpan = 16;

// Where the states of the segment that holds token t are kept. They are [N][channels], so that
// neighbouring channels are neighbouring floats.
inline size_t kept_at(Place place, int t, uint channels, uint N) {
  return span_index<kSegment>(place, t) * (channels * N);
}

}  // namespace mk
