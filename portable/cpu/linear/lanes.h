// Vectors of 32-bit words, and how the linear kernels load and transpose them.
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
#elif defined(__aarch64__) && !defined(MK_LANES)
#include <arm_neon.h>
#define MK_NEON
#endif

namespace mk {

using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));
using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));
using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Vec))));
using QuadWords = uint32_t __attribute__((vector_size(sizeof(Quad))));
using EveryLane = std::make_index_sequence<kLanes>;

MK_INLINE inline Words load_words(const void* from) {
  Words x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

MK_INLINE inline void store_words(void* to, Words x) { std::memcpy(to, &x, sizeof x); }

// The first `count` words, and then zeros.
MK_INLINE inline Words load_first_words(const void* from, int count) {
#if defined(MK_AVX512)
  return Words(_mm512_maskz_loadu_epi32((1 << count) - 1, from));
#else
  Words x{};
  std::memcpy(&x, from, 4 * count);
  return x;
#endif
}

// The compiler keeps these values in registers, and computes them in the order of the source.
template <typename Vector>
MK_INLINE inline Vector in_order(Vector x) {
#if defined(MK_AVX512) || defined(MK_AVX2)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// Lane i is from[places[i]].
MK_INLINE inline Vec looked_up(const float* from, Words places) {
#if defined(MK_AVX512)
  return _mm512_permutexvar_ps(__m512i(places), load(from));
#elif defined(MK_AVX2)
  return _mm256_permutevar8x32_ps(load(from), __m256i(places));
#else
  Vec x;
  MK_UNROLL
  for (int i = 0; i < kLanes; ++i) x[i] = from[places[i]];
  return x;
#endif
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

template <int Odd>
struct EverySecond {
  static constexpr uint32_t of(size_t i) { return 2 * i + Odd; }
};

// Takes N vectors as one run of words. Vector j gets every Nth of those, from word j on.
template <int N>
MK_INLINE inline void deinterleave(Words (&vectors)[N]) {
  for (int done = 1; done < N; done *= 2) {
    Words next[N];
    for (int i = 0; i < N / 2; ++i) {
      next[i] = shuffled<EverySecond<0>>(vectors[2 * i], vectors[2 * i + 1], EveryLane());
      next[i + N / 2] = shuffled<EverySecond<1>>(vectors[2 * i], vectors[2 * i + 1], EveryLane());
    }
    std::memcpy(vectors, next, sizeof next);
  }
}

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

// Within each four lanes, takes `Width` lanes from `a` and from `b` by turns.
template <int Width, int Half>
struct InterleaveInQuads {
  static constexpr uint32_t of(size_t i) {
    const size_t turn = i % 4 / Width;
    return i / 4 * 4 + 2 * Half + turn / 2 * Width + i % Width + turn % 2 * kLanes;
  }
};

// Interleaves `a` with `b`. The first halves of their quads go to `a`, and the second ones to `b`.
template <int Width, typename Vector>
MK_INLINE inline void interleave(Vector& a, Vector& b) {
  const Words first = shuffled<InterleaveInQuads<Width, 0>>(Words(a), Words(b), EveryLane());
  b = Vector(shuffled<InterleaveInQuads<Width, 1>>(Words(a), Words(b), EveryLane()));
  a = Vector(first);
}

// Transposes each square of four vectors by four lanes.
template <typename Vector>
MK_INLINE inline void transpose_in_quads(Vector (&rows)[4]) {
  Vector a = rows[0], b = rows[1], c = rows[2], d = rows[3];
  interleave<1>(a, b);
  interleave<1>(c, d);
  interleave<2>(a, c);
  interleave<2>(b, d);
  rows[0] = a, rows[1] = c, rows[2] = b, rows[3] = d;
}

// A quad is four words. These lie `step` bytes apart.
MK_INLINE inline Words load_quads(const void* start, int64_t step) {
  const char* from = static_cast<const char*>(start);
#if defined(MK_AVX512) || defined(MK_AVX2)
  const auto quad = [&](int i) { return _mm_loadu_si128((const __m128i*)(from + i * step)); };
#endif
#if defined(MK_AVX512)
  const __m512i two = _mm512_mask_broadcast_i32x4(_mm512_castsi128_si512(quad(0)), 0xf0, quad(1));
  const __m512i three = _mm512_mask_broadcast_i32x4(two, 0xf00, quad(2));
  return Words(_mm512_mask_broadcast_i32x4(three, 0xf000, quad(3)));
#elif defined(MK_AVX2)
  return Words(_mm256_inserti128_si256(_mm256_castsi128_si256(quad(0)), quad(1), 1));
#else
  Words x;
  for (int i = 0; i < kLanes / 4; ++i) {
    std::memcpy(reinterpret_cast<char*>(&x) + 16 * i, from + i * step, 16);
  }
  return x;
#endif
}

MK_INLINE inline void store_quads(void* start, int64_t step, Vec x) {
  MK_UNROLL
  for (int i = 0; i < kLanes / 4; ++i) {
    const Quad quad{x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
    std::memcpy(static_cast<char*>(start) + i * step, &quad, sizeof quad);
  }
}

// Reads a quad from each of kLanes rows. Lane i of to[j * pitch] becomes word j of row i. The rows
// come in sets of four, and the sets lie `set_step` bytes apart.
MK_INLINE inline void transpose_quads(const char* from, int64_t row_step, int64_t set_step,
                                      Words* to, int pitch) {
  Words rows[4];
  MK_UNROLL
  for (int i = 0; i < 4; ++i) rows[i] = load_quads(from + i * row_step, set_step);
  transpose_in_quads(rows);
  MK_UNROLL
  for (int j = 0; j < 4; ++j) to[j * pitch] = rows[j];
}

// A vector's worth of neighbours, as float32. They are read as bytes, since they may have been
// written as another type, and the compiler would then drop that write.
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
#elif defined(MK_NEON)
  float16x4_t halves;
  std::memcpy(&halves, from, sizeof halves);
  return Vec(vcvt_f32_f16(halves));
#else
  Vec x;
  for (int i = 0; i < kLanes; ++i) {
    Float16 half(0.0f);
    std::memcpy(&half, from + i, sizeof half);
    x[i] = float(half);
  }
  return x;
#endif
}

// The bytes stay whole numbers.
MK_INLINE inline Words widened(const uint8_t* from) {
  uint8_t __attribute__((vector_size(kLanes))) bytes;
  std::memcpy(&bytes, from, kLanes);
  return __builtin_convertvector(bytes, Words);
}

template <int Distance>
struct Swap {
  static constexpr uint32_t of(size_t i) { return i ^ Distance; }
};

template <int Distance = kLanes / 2>
MK_INLINE inline int32_t largest_lane(Ints x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    const Ints other = Ints(shuffled<Swap<Distance>>(Words(x), Words(x), EveryLane()));
    return largest_lane<Distance / 2>(other > x ? other : x);
  }
}

// Bit i says whether lane i of a comparison is true.
MK_INLINE inline uint32_t true_lanes(Ints comparison) {
#if defined(MK_AVX512)
  return _mm512_test_epi32_mask(__m512i(comparison), __m512i(comparison));
#elif defined(MK_AVX2)
  return _mm256_movemask_ps(__m256(comparison));
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= comparison[i] & (1 << i);
  return bits;
#endif
}

}  // namespace mk
