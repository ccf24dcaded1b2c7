// Takes the place of the header that MLX puts before every custom kernel, which cannot be compiled
// as C++ because it overloads on address spaces.
#pragma once

#include <metal_stdlib>

using namespace metal;

typedef half float16_t;
typedef bfloat bfloat16_t;

#define MLX_MTL_CONST static constant constexpr const
#define MLX_MTL_PRAGMA_UNROLL _Pragma("clang loop unroll(full)")

template <typename T, typename U>
inline T ceildiv(T n, U unit) {
  return (n + unit - 1) / unit;
}

inline float log1p(float x) { return __builtin_log1pf(x); }

namespace sim {

inline uint3 position(Attribute which) {
  return uint3(attribute(which, 0), attribute(which, 1), attribute(which, 2));
}

// What a `threadgroup` declaration is rewritten to: one object for the whole threadgroup.
template <typename T, int Index>
inline threadgroup T& shared() {
#if defined(SIM_PROXY)
  static __attribute__((shared)) T variable;
  return *(threadgroup T*)&variable;
#else
  return *(threadgroup T*)Bits(threadgroup_variable(Index, sizeof(T)));
#endif
}

}  // namespace sim

#pragma GCC poison double
