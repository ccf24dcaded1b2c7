// Finding NaN and infinity in values. A hidden key has a weight of zero, but zero times NaN is NaN,
// so they must stay out of a product in which some row does not see them.
#include "pages.h"

namespace mk {

inline bool is_finite(float x) { return metal::abs(x) < INFINITY; }

inline float non_finite_part(float x) { return is_finite(x) ? 0.0f : x; }

// The exponent's bits of each number in a word. They are all set in NaN and infinity.
template <typename Stored>
inline uint exponents_in_word() {
  return 0x7f800000u;
}

template <>
inline uint exponents_in_word<half>() {
  return 0x7c007c00u;
}

template <>
inline uint exponents_in_word<bfloat16_t>() {
  return 0x7f807f80u;
}

// All bits of each number in a word that is not finite.
template <typename Stored>
inline uint non_finite_bits(uint word) {
  const uint exponents = exponents_in_word<Stored>(), ones = exponents & ~(exponents << 1);
  // Only a full exponent carries into the place of the sign when one is added to it.
  const uint signs = ((word & exponents) + ones) & ~exponents;
  return (signs << 1) - (signs >> (8 * sizeof(Stored) - 1));
}

// Puts zeros in the place of the channels that are not finite, and says whether there were any.
template <typename Stored, int Width, int Length, int Bits, bool Fp8, int Group>
MK_INLINE bool clear_non_finite(thread StoredRun<Stored, Width, Length, Bits, Fp8, Group>& run) {
  if (Bits > 0) {
    // One test serves both, since the mean of two finite numbers is finite.
    const bool is_sound = is_finite(0.5f * run.scale + 0.5f * run.bias);
    run.scale = is_sound ? run.scale : 0.0f;
    run.bias = is_sound ? run.bias : 0.0f;
    return !is_sound;
  }
  constexpr int kWords = sizeof(run.words) / sizeof(uint);
  uint found = 0;
  MK_UNROLL
  for (int i = 0; i < kWords; ++i) {
    const uint bits = non_finite_bits<Stored>(run.words[i]);
    run.words[i] &= ~bits;
    found |= bits;
  }
  return found != 0;
}

}  // namespace mk
