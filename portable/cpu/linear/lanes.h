// Vectors of 32-bit words, and the three kinds of product that the linear kernels make of them.
#pragma once

#include <algorithm>
#include <utility>

#include "tensor.h"

#if defined(__AVX2__) && !defined(MK_LANES)
#include <immintrin.h>
#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define MK_AVX512
#elif !defined(__AVX512F__)
#define MK_AVX2
#endif
#endif

namespace mk {

using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));
using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));
using EveryLane = std::make_index_sequence<kLanes>;

MK_INLINE inline Words load_words(const void* from) {
  Words x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

MK_INLINE inline void store_words(void* to, Words x) { std::memcpy(to, &x, sizeof x); }

// The compiler keeps these values in registers, and computes them in the order of the source.
template <typename Vector>
MK_INLINE inline Vector in_order(Vector x) {
#if defined(MK_AVX512) || defined(MK_AVX2)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// Lane i is lane Map::of(i) of `a` followed by `b`.
template <typename Map, size_t... I>
MK_INLINE inline Words shuffled(Words a, Words b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Map::of(I)...);
#else
  return __builtin_shuffle(a, b, Words{Map::of(I)...});
#endif
}

// Lane i is Map::of(i).
template <typename Map, size_t... I>
MK_INLINE inline Words numbered(std::index_sequence<I...>) {
  return Words{Map::of(I)...};
}

template <int Half>
struct Interleave {
  static constexpr uint32_t of(size_t i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; }
};

// Transposes a square of kLanes words. Each round interleaves its upper half with its lower.
inline void transpose(const void* from, int64_t from_stride, void* to, int64_t to_stride) {
  Words rows[kLanes], next[kLanes];
  MK_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    rows[i] = load_words(static_cast<const char*>(from) + 4 * i * from_stride);
  }
  MK_UNROLL
  for (int done = 1; done < kLanes; done *= 2) {
    MK_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = shuffled<Interleave<0>>(rows[i], rows[i + kLanes / 2], EveryLane());
      next[2 * i + 1] = shuffled<Interleave<1>>(rows[i], rows[i + kLanes / 2], EveryLane());
    }
    MK_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
  MK_UNROLL
  for (int i = 0; i < kLanes; ++i) store_words(static_cast<char*>(to) + 4 * i * to_stride, rows[i]);
}

// Lane i is from[places[i]]. With four lanes, the callers' places are all zero.
MK_INLINE inline Vec looked_up(const float* from, [[maybe_unused]] Words places) {
#if defined(MK_AVX512)
  return _mm512_permutexvar_ps(__m512i(places), load(from));
#elif defined(MK_AVX2)
  return _mm256_permutevar8x32_ps(load(from), __m256i(places));
#else
  Vec x;
  MK_UNROLL
  for (int i = 0; i < kLanes; ++i) x[i] = from[kLanes == 4 ? 0 : places[i]];
  return x;
#endif
}

// A vector's worth of neighbours, as float32.
MK_INLINE inline Vec widened(const float* from) { return load(from); }

MK_INLINE inline Vec widened(const Bfloat16* from) {
#if defined(MK_AVX512)
  return Vec(Words(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from))) << 16);
#elif defined(MK_AVX2)
  return Vec(Words(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from))) << 16);
#else
  uint16_t __attribute__((vector_size(2 * kLanes))) bits;
  std::memcpy(&bits, from, sizeof bits);
  return Vec(__builtin_convertvector(bits, Words) << 16);
#endif
}

MK_INLINE inline Vec widened(const Float16* from) {
#if defined(MK_AVX512)
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
#elif defined(MK_AVX2) && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#else
  Vec x;
  for (int i = 0; i < kLanes; ++i) {
#if defined(__aarch64__)
    x[i] = reinterpret_cast<const __fp16*>(from)[i];
#else
    x[i] = float(from[i]);
#endif
  }
  return x;
#endif
}

// The largest absolute value in whole vectors. As integers, infinity and NaN are the largest.
MK_INLINE inline float largest_size(const float* values, int64_t count) {
  Ints sizes{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints size = Ints(load(values + i)) & INT32_MAX;
    sizes = size > sizes ? size : sizes;
  }
  int32_t largest = 0;
  for (int i = 0; i < kLanes; ++i) largest = std::max(largest, sizes[i]);
  return float_of(largest);
}

// In each kind of product, a word holds kInWord numbers, and `add` sums their products by lane.
struct FloatMath {
  static constexpr int kInWord = 1;
  using Sum = Vec;
  MK_INLINE static Sum add(Sum total, Words a, Words b) { return total + Vec(a) * Vec(b); }
  MK_INLINE static Vec floats(Sum total) { return total; }
};

// Pairs of 16-bit integers, at twice the rate of float32. Elsewhere they would be no faster.
#if defined(MK_AVX512) || defined(MK_AVX2)
struct IntegerMath {
  static constexpr int kInWord = 2;
  using Sum = Ints;
  MK_INLINE static Sum add(Sum total, Words a, Words b) {
#if defined(MK_AVX512) && defined(__AVX512VNNI__)
    // With the intrinsic, GCC 12 copies every sum to another register and back.
    asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#elif defined(MK_AVX512)
    total += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
    total += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
    return Ints(in_register(Vec(total)));  // or GCC puts off the additions, and spills the products
  }
  MK_INLINE static Vec floats(Sum total) { return __builtin_convertvector(total, Vec); }
};
#else
using IntegerMath = FloatMath;
#endif

// Pairs of bfloat16, summed in float32.
#if defined(MK_AVX512) && defined(__AVX512BF16__)
struct BfloatMath {
  static constexpr int kInWord = 2;
  using Sum = Vec;
  MK_INLINE static Sum add(Sum total, Words a, Words b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
  }
  MK_INLINE static Vec floats(Sum total) { return total; }
};
#else
using BfloatMath = FloatMath;
#endif

}  // namespace mk
