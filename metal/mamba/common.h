// What the selective scan's and SSD's kernels share.
#include "../sequence.h"

namespace mk {

constant constexpr int kSoftplus = kFirstOwnFlag;
constant constexpr int kHasBias = 2 * kFirstOwnFlag;
constant constexpr int kHasSkip = 4 * kFirstOwnFlag;
constant constexpr int kSkipByHead = 8 * kFirstOwnFlag;
constant constexpr int kHasGate = 16 * kFirstOwnFlag;

// `raw` includes the bias. Comparing, unlike `clamp`, keeps a NaN.
inline float time_step(Place place, float raw, float low, float high) {
  if (has(place, kSoftplus)) {
    raw = (raw > 0.0f ? raw : 0.0f) + log1p(metal::precise::exp(-metal::abs(raw)));
  }
  return raw < low ? low : raw > high ? high : raw;
}

template <typename Skip>
inline float skip_of(int flags, Skip D, uint head, uint channel) {
  return read_if((flags & kHasSkip) != 0, D, (flags & kSkipByHead) != 0 ? head : channel);
}

// y silu(z), for neighbouring channels of a token that exists.
template <int Count, typename Gate>
MK_INLINE Run<Count> gated(Place place, Run<Count> y, Gate z, size_t at) {
  if (!has(place, kHasGate)) return y;
  const Run<Count> gates = load_run<Count>(z + at);
  MK_UNROLL
  for (int i = 0; i < Count; ++i) y.at[i] *= silu(gates.at[i]);
  return y;
}

// Where a head finds the N values of B or C. A constant one has no groups, and a row for each head.
inline Track projection_of(Place place, uint groups, uint head, uint heads, uint N) {
  if (groups == 0) return Track{head * N, 0};
  return Track{place.token * (groups * N) + head / (heads / groups) * N, int(groups * N)};
}

}  // namespace mk
