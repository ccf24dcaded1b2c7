// A strided view of a caller's array, read and written as rows of float32.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstring>

#include "simd.h"

#define MK_EXPORT extern "C" __attribute__((visibility("default")))

namespace mk {

enum class Dtype : int64_t { kFloat32, kFloat16, kBfloat16, kOther };

inline uint32_t bits_of(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return bits;
}

inline float float_of(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

// The conversions select instead of branching, so loops over them vectorise.
struct Bfloat16 {
  uint16_t bits;

  explicit Bfloat16(float x) {
    const uint32_t wide = bits_of(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }
  explicit operator float() const { return float_of(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  explicit Float16(float x) {
    const uint32_t size = bits_of(x) & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    // One ulp of 0.5f is 2^-24, the spacing of float16's subnormals, so the addition rounds.
    const uint32_t tiny = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    const uint32_t huge = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const uint32_t is_tiny = -uint32_t{size < (113u << 23)};
    const uint32_t finite = (tiny & is_tiny) | (normal & ~is_tiny);
    bits = ((bits_of(x) >> 16) & 0x8000) | (size >= (143u << 23) ? huge : finite);
  }
  explicit operator float() const {
    const int32_t size = bits & 0x7fff;
    const uint32_t normal = (uint32_t(size) << 13) + ((size >= 0x7c00 ? 224u : 112u) << 23);
    const uint32_t tiny = bits_of(float(size) * 0x1p-24f);
    const uint32_t is_tiny = -uint32_t{size < 0x400};
    return float_of((uint32_t(bits & 0x8000) << 16) | (tiny & is_tiny) | (normal & ~is_tiny));
  }
};

// Six 64-bit words, filled in by one of the bindings. Missing axes have stride 0.
struct Tensor {
  char* data;  // null for an optional argument that was not given
  Dtype dtype;
  int64_t strides[4];  // in bytes

  char* row(int64_t a, int64_t b, int64_t c = 0) const {
    return data + a * strides[0] + b * strides[1] + c * strides[2];
  }

  // Inlining these two at every use would double the time to compile a kernel.
  [[gnu::noinline]] void read(int64_t a, int64_t b, int64_t c, int64_t n, float* to) const {
    switch (dtype) {
      case Dtype::kFloat16:
        return widen<Float16>(row(a, b, c), n, to);
      case Dtype::kBfloat16:
        return widen<Bfloat16>(row(a, b, c), n, to);
      default:
        return widen<float>(row(a, b, c), n, to);
    }
  }

  [[gnu::noinline]] void write(int64_t a, int64_t b, int64_t c, int64_t n,
                               const float* from) const {
    switch (dtype) {
      case Dtype::kFloat16:
        return narrow<Float16>(from, n, row(a, b, c));
      case Dtype::kBfloat16:
        return narrow<Bfloat16>(from, n, row(a, b, c));
      default:
        return narrow<float>(from, n, row(a, b, c));
    }
  }

  MK_INLINE void prefetch(int64_t a, int64_t b, int64_t c, int64_t n) const {
    const char* start = row(a, b, c);
    const int64_t bytes = n * (dtype == Dtype::kFloat32 ? 4 : 2);
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(start + i, 0, 2);
  }

  // For a new, contiguous result of `batch` rows. Faulting it in by small pages can take half as
  // long as computing it.
  void prefer_huge_pages([[maybe_unused]] int64_t batch) const {
#if defined(MADV_HUGEPAGE)
    constexpr uintptr_t kHuge = 2 << 20;
    const uintptr_t start = (reinterpret_cast<uintptr_t>(data) + kHuge - 1) / kHuge * kHuge;
    const uintptr_t end = reinterpret_cast<uintptr_t>(row(batch, 0)) / kHuge * kHuge;
    if (end > start + kHuge) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
  }

  // The same array, read and written along one of its first three axes in place of the fourth.
  Tensor along(int axis) const {
    Tensor turned = *this;
    turned.strides[3] = strides[axis];
    return turned;
  }

  // The same rows from element `first` on.
  Tensor from_column(int64_t first) const {
    Tensor rest = *this;
    rest.data += first * strides[3];
    return rest;
  }

 private:
  template <typename T>
  void widen(const char* from, int64_t n, float* __restrict to) const {
    const int64_t step = strides[3];
    if (step == sizeof(T)) {
      for (int64_t i = 0; i < n; ++i) to[i] = float(reinterpret_cast<const T*>(from)[i]);
    } else {
      for (int64_t i = 0; i < n; ++i) to[i] = float(*reinterpret_cast<const T*>(from + i * step));
    }
  }

  template <typename T>
  void narrow(const float* __restrict from, int64_t n, char* to) const {
    const int64_t step = strides[3];
    if (step == sizeof(T)) {
      for (int64_t i = 0; i < n; ++i) reinterpret_cast<T*>(to)[i] = T(from[i]);
    } else {
      for (int64_t i = 0; i < n; ++i) *reinterpret_cast<T*>(to + i * step) = T(from[i]);
    }
  }
};

}  // namespace mk
