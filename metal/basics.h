// What every kernel uses. Inputs are `device` or, below eight elements, `constant`, so functions
// take them through a template parameter.

// Full unrolling is what lets an array live in registers.
#define MK_UNROLL _Pragma("clang loop unroll(full)")

// A loop that stays rolled holds the values of one turn at a time.
#define MK_NO_UNROLL _Pragma("clang loop unroll(disable)")

// A function that takes or gives tiles or arrays must be inlined, or they would go through memory.
#define MK_INLINE inline __attribute__((always_inline))

namespace mk {

constant constexpr uint kAllRows = 0xffff;

inline bool has_bit(uint bits, int index) { return ((bits >> index) & 1) != 0; }

// Selecting, unlike a product with zero, keeps a masked NaN out and reads nothing past the end.
template <typename Pointer>
inline float read_if(bool wanted, Pointer from, size_t index) {
  return wanted ? static_cast<float>(from[index]) : 0.0f;
}

inline float finite_or_zero(float x) { return metal::isfinite(x) ? x : 0.0f; }

// The largest power of two that divides `count`, up to `most`.
constexpr int widest_run(int count, int most) {
  while (count % most != 0) most /= 2;
  return most;
}

// Neighbours in memory.
template <int Count>
struct Run {
  float at[Count];
};

#include "runs.h"

// Sums over each aligned group of `Lanes` lanes, for all of them.
template <int Lanes>
inline float group_sum(float x) {
  MK_UNROLL
  for (ushort distance = 1; distance < Lanes; distance *= 2) x += simd_shuffle_xor(x, distance);
  return x;
}

// Leaves the total of x[j], for j under 4, in lane j of each group of 4 to 32 `Lanes`.
template <int Lanes>
MK_INLINE float transposed_sum(const thread float* x, int part) {
  const bool odd = (part & 1) != 0, upper = (part & 2) != 0;
  const float low = (odd ? x[1] : x[0]) + simd_shuffle_xor(odd ? x[0] : x[1], ushort(1));
  const float high = (odd ? x[3] : x[2]) + simd_shuffle_xor(odd ? x[2] : x[3], ushort(1));
  float total = (upper ? high : low) + simd_shuffle_xor(upper ? low : high, ushort(2));
  MK_UNROLL
  for (ushort distance = 4; distance < Lanes; distance *= 2) {
    total += simd_shuffle_xor(total, distance);
  }
  return total;
}

inline float sigmoid(float x) { return 1.0f / (1.0f + metal::precise::exp(-x)); }

inline float silu(float x) { return x * sigmoid(x); }

inline float silu_slope(float x) {
  const float s = sigmoid(x);
  return s * (1.0f + x * (1.0f - s));
}

}  // namespace mk
