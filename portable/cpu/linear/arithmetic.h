// The instructions with which the linear kernels multiply.
//
// In each kind, a word holds kInWord numbers, each with the bits of a `Number`, and `add` sums the
// products of two words in each lane. An integer kind takes activations up to kLargest. If a CPU
// lacks the instructions for a kind, its name stands for the next more accurate one.
#pragma once

#include <type_traits>

#include "linear/lanes.h"

namespace mk {

// A chain of additions starts from `begin(total)`, and `end` joins it to that total. It may be
// kChain long.
template <typename Total>
struct WideSums {
  using Sum = Total;
  static constexpr int kChain = 32;
  static constexpr bool kHasSignedCodes = false;  // a code's byte is 128 less than the code
  static constexpr bool kHasMatrices = false;
  MK_INLINE static Sum begin(Sum total) { return total; }
  MK_INLINE static Sum end(Sum, Sum chain) { return chain; }
};

struct FloatMath : WideSums<Vec> {
  using Number = uint32_t;
  static constexpr int kInWord = 1, kLargest = 0;
  MK_INLINE static Sum add(Sum total, Words a, Words b) { return total + Vec(a) * Vec(b); }
};

// Pairs of bfloat16, summed in float32.
#if defined(MK_AVX512) && defined(__AVX512BF16__)
struct BfloatMath : WideSums<Vec> {
  static constexpr int kInWord = 2;
  MK_INLINE static Sum add(Sum total, Words a, Words b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
  }
};
#else
using BfloatMath = FloatMath;
#endif

// These are written in assembly. With intrinsics, GCC 12 copies every sum to another register and
// back, or puts off the additions and spills the products.
#if defined(MK_AVX512) && defined(__AVX512VNNI__)
#define MK_VNNI ""
#elif defined(MK_AVX2) && defined(__AVXVNNI__)
#define MK_VNNI "%{vex%} "
#endif

// Pairs of 16-bit integers, at twice the rate of float32. On Arm they would be no faster.
#if defined(MK_AVX512) || defined(MK_AVX2)
struct ShortMath : WideSums<Ints> {
  using Number = uint16_t;
  static constexpr int kInWord = 2, kLargest = 32767;
  MK_INLINE static Sum add(Sum total, Words codes, Words x) {
#if defined(MK_VNNI)
    asm(MK_VNNI "vpdpwssd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(x));
#else
    Sum products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
        : "+v"(total), "=&v"(products)
        : "v"(codes), "v"(x));
#endif
    return total;
  }
};
#else
using ShortMath = FloatMath;
#endif

// Four codes of up to `LargestCode` times four signed bytes, at two to four times that rate again.
#if defined(MK_VNNI) || (defined(MK_NEON) && defined(__ARM_FEATURE_DOTPROD))
template <int LargestCode>
struct ByteMath : WideSums<Ints> {
  using Number = uint8_t;
  static constexpr int kInWord = 4, kLargest = 127;
#if defined(MK_VNNI)
  MK_INLINE static Sum add(Sum total, Words codes, Words x) {
    asm(MK_VNNI "vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(x));
    return total;
  }
#else
  static constexpr bool kHasSignedCodes = LargestCode > 127;
  MK_INLINE static Sum add(Sum total, Words codes, Words x) {
    return Sum(vdotq_s32(int32x4_t(total), int8x16_t(codes), int8x16_t(x)));
  }
#endif
#if defined(__ARM_FEATURE_MATMUL_INT8)
  // Two rows of eight codes times two tokens, at twice the rate of `add`. Lane 2 * token + row
  // takes their sum.
  static constexpr bool kHasMatrices = true;
  MK_INLINE static Sum add_matrices(Sum total, Words codes, const uint32_t* first,
                                    const uint32_t* second) {
    const int8x16_t x = vreinterpretq_s8_u32(vcombine_u32(vld1_u32(first), vld1_u32(second)));
    return Sum(vmmlaq_s32(int32x4_t(total), x, int8x16_t(codes)));
  }
#endif
};
#elif defined(MK_AVX512) || defined(MK_AVX2)
// Without VNNI the sums of a chain have 16 bits, which codes of 8 bits would overflow at once.
template <int LargestCode>
struct NarrowByteMath : WideSums<Ints> {
  using Number = uint8_t;
  static constexpr int kInWord = 4, kLargest = 127;
  static constexpr int kMostAdditions = INT16_MAX / (2 * kLargest * LargestCode);
  static constexpr int kChain = kMostAdditions >= 8 ? 8 : kMostAdditions >= 4 ? 4 : 2;

  MK_INLINE static Sum begin(Sum) { return Sum{}; }
  MK_INLINE static Sum add(Sum chain, Words codes, Words x) {
#if defined(MK_AVX512)
    const auto products = Halves(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)));
#else
    const auto products = Halves(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
#endif
    return Sum(in_order(Halves(chain) + products));
  }
  MK_INLINE static Sum end(Sum total, Sum chain) {
#if defined(MK_AVX512)
    return total + Sum(_mm512_madd_epi16(__m512i(chain), _mm512_set1_epi16(1)));
#else
    return total + Sum(_mm256_madd_epi16(__m256i(chain), _mm256_set1_epi16(1)));
#endif
  }
};
template <int LargestCode>
using ByteMath = std::conditional_t<(LargestCode < 64), NarrowByteMath<LargestCode>, ShortMath>;
#else
template <int LargestCode>
using ByteMath = FloatMath;
#endif

}  // namespace mk
