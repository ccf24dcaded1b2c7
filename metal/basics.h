// What every kernel uses. Inputs are `device` or, below eight elements, `constant`, so functions
// take them through a template parameter.

// Full unrolling is what lets an array live in registers.
#define MK_UNROLL _Pragma("clang loop unroll(full)")

namespace mk {

constant constexpr uint kAllRows = 0xffff;

inline bool has_bit(uint bits, int index) { return ((bits >> index) & 1) != 0; }

// Selecting, unlike a product with zero, keeps a masked NaN out and reads nothing past the end.
template <typename Pointer>
inline float read_if(bool wanted, Pointer from, size_t index) {
  return wanted ? static_cast<float>(from[index]) : 0.0f;
}

// Sums over each aligned group of `Lanes` lanes, for all of them.
template <int Lanes>
inline float group_sum(float x) {
  MK_UNROLL
  for (ushort distance = 1; distance < Lanes; distance *= 2) x += simd_shuffle_xor(x, distance);
  return x;
}

}  // namespace mk
