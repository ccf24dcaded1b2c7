// One float vector type for AVX-512, AVX2, SSE and NEON, from the GCC and Clang vector extension.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

// Full unrolling is what lets an array of vectors live in registers.
#define MK_UNROLL _Pragma("GCC unroll 16")

namespace mk {

#if defined(MK_LANES)
constexpr int kLanes = MK_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

// Neither needs an aligned address.
inline Vec load(const float* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

// Stops GCC from reading `x` from memory again at each use, which makes a loop load-bound.
inline Vec in_register(Vec x) {
#if defined(__AVX__) && !defined(MK_LANES)
  asm("" : "+v"(x));
#endif
  return x;
}

inline float sum(Vec x) {
  Quad total = {x[0], x[1], x[2], x[3]};
  MK_UNROLL
  for (int i = 4; i < kLanes; i += 4) total += Quad{x[i], x[i + 1], x[i + 2], x[i + 3]};
  total += Quad{total[2], total[3], total[0], total[1]};
  return total[0] + total[1];
}

// `n` is a multiple of kLanes.
inline float dot(const float* a, const float* b, int64_t n) {
  Vec total{};
  for (int64_t i = 0; i < n; i += kLanes) total += load(a + i) * load(b + i);
  return sum(total);
}

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }

constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// Zeroed rows of floats, each padded to whole cache lines so that loops need no tail.
class Rows {
 public:
  Rows(int64_t count, int64_t width)
      : stride_(round_up(width, 16)), data_(new (kAlignment) float[count * stride_]()) {}

  float* operator[](int64_t row) const { return data_.get() + row * stride_; }
  int64_t stride() const { return stride_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* data) const { ::operator delete[](data, kAlignment); }
  };
  int64_t stride_;
  std::unique_ptr<float[], Free> data_;
};

// A decaying state passes through the subnormal range, where x86 arithmetic can be a hundred
// times slower. While this object lives, subnormals count as zero, as they do in XLA.
class FlushSubnormals {
#if defined(__SSE__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace mk
