// The codes of a quantized row. `ops/kv_quantize/formats.py` describes them.
#pragma once

#include "tensor.h"

namespace mk {

// Eight channels, whatever the width of the machine's vectors.
using Octet = float __attribute__((vector_size(32)));
using Codes = int32_t __attribute__((vector_size(32)));

constexpr float kFp8Max = 448.0f;

struct Format {
  int64_t bits;  // 0 for floats
  int64_t fp8, group;
};

MK_INLINE inline float scalar_of(const char* at, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return float(*reinterpret_cast<const Bfloat16*>(at));
  if (dtype == Dtype::kFloat16) return float(*reinterpret_cast<const Float16*>(at));
  return *reinterpret_cast<const float*>(at);
}

// Gives scale * code + bias, for the code in the low bits of each lane. The vectors may be wider
// than the machine's, and so go by reference.
template <int Bits, bool Fp8, typename Integers, typename Reals>
MK_INLINE inline void decode_lanes(const Integers& codes, float scale, float bias, Reals& values) {
  if (Fp8) {
    // Read as a normal number, a code with an exponent of zero lies halfway from its value to 2^-6.
    const Reals normal = Reals(((codes & 127) + (120 << 3)) << 20), tiny = normal * 2.0f - 0x1p-6f;
    values = Reals(Integers(tiny < normal ? tiny : normal) | ((codes & 128) << 24));
  } else {
    values = __builtin_convertvector(codes & ((1 << Bits) - 1), Reals);
  }
  values = values * scale + bias;
}

// Writes scale * code + bias for the eight channels whose words start at `from`.
template <int Bits, bool Fp8>
MK_INLINE inline void decode_octet(const char* from, int64_t step, float scale, float bias,
                                   float* to) {
  const int32_t low = *reinterpret_cast<const int32_t*>(from);
  Codes codes;
  if (Bits == 4) {
    codes = (Codes{} + low) >> Codes{0, 4, 8, 12, 16, 20, 24, 28};
  } else {
    const int32_t high = *reinterpret_cast<const int32_t*>(from + step);
    constexpr Codes kUpper{0, 0, 0, 0, -1, -1, -1, -1};
    const Codes words = ((Codes{} + low) & ~kUpper) | ((Codes{} + high) & kUpper);
    codes = words >> Codes{0, 8, 16, 24, 0, 8, 16, 24};
  }
  Octet values;
  decode_lanes<Bits, Fp8>(codes, scale, bias, values);
  std::memcpy(to, &values, sizeof values);
}

inline uint32_t to_fp8(float x) {
  const float size = __builtin_fabsf(x) < kFp8Max ? __builtin_fabsf(x) : kFp8Max;
  const uint32_t bits = bits_of(size);
  const uint32_t normal = ((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - (120 << 3);
  return (size < 0x1p-6f ? uint32_t(__builtin_rintf(size * 512)) : normal) | (x < 0 ? 0x80 : 0);
}

}  // namespace mk
