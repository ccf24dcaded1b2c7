// The 16-bit float types, in names that belong to no one language.
#pragma once

namespace sim {

// Like Metal's bfloat, it is not made from a float without a cast.
template <int Mantissa>
struct Narrow {
  static constexpr int kBias = (1 << (14 - Mantissa)) - 1;
  static constexpr int kInfinity = (2 * kBias + 1) << Mantissa;
  unsigned short bits;

  Narrow() = default;
  explicit Narrow(float x) {
    const float size = __builtin_fabsf(x);
    const int exponent = int(__builtin_bit_cast(unsigned, size) >> 23) - 127;
    const int clamped = exponent < 1 - kBias ? 1 - kBias : exponent;
    int magnitude = size != size ? kInfinity | 1 << (Mantissa - 1) : kInfinity;
    if (exponent <= kBias) {
      const int units = int(__builtin_rintf(__builtin_ldexpf(size, Mantissa - clamped)));
      magnitude = ((clamped + kBias - 1) << Mantissa) + units;
    }
    bits = (__builtin_bit_cast(unsigned, x) >> 16 & 0x8000) | magnitude;
  }

  operator float() const {
    const int field = (bits & 0x7fff) >> Mantissa, fraction = bits & ((1 << Mantissa) - 1);
    float size = __builtin_ldexpf(float(field ? fraction + (1 << Mantissa) : fraction),
                                  (field ? field : 1) - kBias - Mantissa);
    if (field == 2 * kBias + 1) size = fraction ? __builtin_nanf("") : __builtin_inff();
    return bits & 0x8000 ? -size : size;
  }
};

}  // namespace sim
