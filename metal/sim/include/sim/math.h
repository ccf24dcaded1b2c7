// Metal's math functions. Here `fast` is as accurate as `precise`.
#pragma once

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

namespace sim::math {

inline float exp(float x) { return __builtin_expf(x); }
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float log2(float x) { return __builtin_log2f(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float sin(float x) { return __builtin_sinf(x); }
inline float cos(float x) { return __builtin_cosf(x); }
inline float floor(float x) { return __builtin_floorf(x); }
inline float rint(float x) { return __builtin_rintf(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline unsigned ctz(unsigned x) { return x == 0 ? 32 : __builtin_ctz(x); }
inline bool isnan(float x) { return x != x; }
inline bool isfinite(float x) { return __builtin_isfinite(x); }

// Both arguments have one type: Metal finds max(float, int) ambiguous.
template <typename T>
inline T max(T a, T b) {
  return a < b || a != a ? b : a;
}
template <typename T>
inline T min(T a, T b) {
  return b < a || a != a ? b : a;
}
template <typename T>
inline T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}
template <typename T>
inline T abs(T x) {
  return x < 0 ? -x : x;
}

}  // namespace sim::math

namespace metal {
using namespace sim::math;
namespace fast = sim::math;
namespace precise = sim::math;
}  // namespace metal
