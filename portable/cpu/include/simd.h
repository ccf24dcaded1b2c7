// One float vector type for AVX-512, AVX2, SSE and NEON, from the GCC and Clang vector extension.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

// Full unrolling is what lets an array of vectors live in registers.
#define MK_UNROLL _Pragma("GCC unroll 16")
// For what must stay in registers, and what only prefetches: GCC drops such a call as idle.
#define MK_INLINE __attribute__((always_inline))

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

constexpr int kPanel = kLanes > 8 ? 2 * kLanes : 16;  // columns in a tile of a matrix product
constexpr int kVecs = kPanel / kLanes;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

// Neither needs an aligned address.
inline Vec load(const float* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <typename Vector>
inline void store(float* to, Vector x) {
  std::memcpy(to, &x, sizeof x);
}

// Stops GCC from reading `x` from memory again at each use, which makes a loop load-bound.
inline Vec in_register(Vec x) {
#if defined(__AVX__) && !defined(MK_LANES)
  asm("" : "+v"(x));
#endif
  return x;
}

inline Quad fold(Vec x) {
  Quad parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  MK_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return parts[0];
}

inline float sum(Vec x) {
  Quad total = fold(x);
  total += Quad{total[2], total[3], total[0], total[1]};
  return total[0] + total[1];
}

// The sums of four vectors, in far fewer steps than one by one.
inline Quad sums(const Vec* x) {
  const auto pairs = [](Quad a, Quad b) {
    return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]};
  };
  return pairs(pairs(fold(x[0]), fold(x[1])), pairs(fold(x[2]), fold(x[3])));
}

// `n` is a multiple of kLanes.
inline float dot(const float* a, const float* b, int64_t n) {
  Vec total{};
  for (int64_t i = 0; i < n; i += kLanes) total += load(a + i) * load(b + i);
  return sum(total);
}

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }

constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
};

// Memory that is aligned for vectors, with a vector to spare. It starts with any contents.
// The allocator's own aligned blocks take several times as long to get.
template <typename Element>
class Buffer {
 public:
  explicit Buffer(int64_t count) : bytes_(new char[count * sizeof(Element) + 128]) {}
  operator Element*() const { return data_; }

 private:
  std::unique_ptr<char[]> bytes_;
  Element* data_ = reinterpret_cast<Element*>((reinterpret_cast<uintptr_t>(&bytes_[63])) / 64 * 64);
};

// A Buffer for a task, which is too short to allocate. A thread keeps it, and has one at a time.
template <typename Element>
class Scratch {
 public:
  explicit Scratch(size_t count) {
    static thread_local std::vector<Vec> kept;
    kept.resize(std::max(kept.size(), count * sizeof(Element) / sizeof(Vec) + 2));
    data_ = reinterpret_cast<Element*>(kept.data());
  }
  operator Element*() const { return data_; }

 private:
  Element* data_;
};

// Zeroed rows of floats, each padded to whole tiles so that loops need no tail.
class Rows {
 public:
  Rows(int64_t count, int64_t width) : stride_(round_up(width, kPanel)), data_(count * stride_) {
    std::memset(data_, 0, count * stride_ * sizeof(float));
  }

  float* operator[](int64_t row) const { return data_ + row * stride_; }
  int64_t stride() const { return stride_; }
  Matrix from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride_}; }
  operator Matrix() const { return from(0, 0); }

 private:
  int64_t stride_;
  Buffer<float> data_;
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
