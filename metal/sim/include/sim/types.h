// Metal's scalar and vector types.
#pragma once

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;

template <typename To, typename From>
inline To as_type(From x) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  return __builtin_bit_cast(To, x);
}

#if defined(SIM_ADDRESS_SPACES)
// A class cannot be read through an address-space pointer.
typedef _Float16 half;
typedef __bf16 bfloat;
#else
#include "narrow.h"

typedef sim::Narrow<10> half;
typedef sim::Narrow<7> bfloat;
#endif

namespace sim {

template <typename T, int N>
struct Components {
  T at[N];
};

template <typename T>
struct Components<T, 2> {
  union {
    T at[2];
    struct {
      T x, y;
    };
  };
};

template <typename T>
struct Components<T, 3> {
  union {
    T at[3];
    struct {
      T x, y, z;
    };
  };
};

template <typename T>
struct Components<T, 4> {
  union {
    T at[4];
    struct {
      T x, y, z, w;
    };
  };
};

}  // namespace sim

namespace metal {

template <typename T, int N>
struct vec : sim::Components<T, N> {
  vec() = default;
  vec(T all) {
    for (int i = 0; i < N; ++i) this->at[i] = all;
  }
  template <typename... Values, typename = enable_if_t<sizeof...(Values) == N>>
  vec(Values... values) {
    int i = 0;
    ((this->at[i++] = static_cast<T>(values)), ...);
  }

  T& operator[](int i) { return this->at[i]; }
  const T& operator[](int i) const { return this->at[i]; }

#define SIM_ELEMENTWISE(op)                                     \
  vec& operator op##=(vec other) {                              \
    for (int i = 0; i < N; ++i) this->at[i] op## = other.at[i]; \
    return *this;                                               \
  }                                                             \
  friend vec operator op(vec a, vec b) { return a op## = b; }
  SIM_ELEMENTWISE(+)
  SIM_ELEMENTWISE(-)
  SIM_ELEMENTWISE(*)
  SIM_ELEMENTWISE(/)
#undef SIM_ELEMENTWISE
  friend vec operator-(vec a) { return vec(T(0)) - a; }
};

}  // namespace metal

#define SIM_VECTORS(T)           \
  typedef metal::vec<T, 2> T##2; \
  typedef metal::vec<T, 3> T##3; \
  typedef metal::vec<T, 4> T##4;
SIM_VECTORS(float)
SIM_VECTORS(int)
SIM_VECTORS(uint)
SIM_VECTORS(short)
SIM_VECTORS(ushort)
SIM_VECTORS(ulong)
#undef SIM_VECTORS
