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
inline float skip_of(Place place, Skip D, uint head, size_t channel) {
  return read_if(has(place, kHasSkip), D, has(place, kSkipByHead) ? size_t(head) : channel);
}

// y silu(z), at a live token.
template <typename Gate>
inline float gated(Place place, float y, Gate z, size_t at) {
  return has(place, kHasGate) ? y * silu(static_cast<float>(z[at])) : y;
}

// Where a head finds the N values of B or C: at `start + t * step` for token t.
struct Projection {
  size_t start, step;
};

// A constant one has no groups, and a row for each head.
inline Projection projection_of(Place place, uint groups, uint head, uint heads, size_t N) {
  if (groups == 0) return Projection{head * N, 0};
  return Projection{(place.token * groups + head / (heads / groups)) * N, groups * N};
}

template <typename Pointer>
inline float value_of(Pointer from, Projection where, int t, int n) {
  return static_cast<float>(from[where.start + t * where.step + n]);
}

}  // namespace mk
