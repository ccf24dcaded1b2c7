// The codes of a quantized weight. The build defines MK_BITS and MK_MODE.
//
// A row is a stream of codes, lowest bit first. Every mode is read as scale * number + bias, with
// one scale and bias for each group. In the affine mode the number is the code. For a 4-bit float
// it is twice its value plus 12, which is whole and not negative. For an 8-bit float it is its
// value.
#pragma once

#include "linear/arithmetic.h"

namespace mk {

enum class Mode { affine, mxfp4, mxfp8, nvfp4 };

constexpr Mode kMode = Mode::MK_MODE;
constexpr int kBits = MK_BITS;
constexpr bool kIsFp4 = kMode == Mode::mxfp4 || kMode == Mode::nvfp4;
constexpr uint32_t kCodeMask = (1u << kBits) - 1;
constexpr int kLargestNumber = kIsFp4 ? 24 : kCodeMask;
// A run of codes fills whole words, and lies in one group.
constexpr int kRun = kMode == Mode::nvfp4 ? 16 : 32, kRunWords = kRun * kBits / 32;

MK_INLINE inline Vec floats_of(Words x) { return __builtin_convertvector(Ints(x), Vec); }

MK_INLINE inline Vec from_fp8(Words bytes) {
  const Words size = bytes & 127;
  const Vec value = Ints(size) < 8 ? floats_of(size) * 0x1p-9f : Vec((size + (120 << 3)) << 20);
  return Vec(Words(value) | (bytes ^ size) << 24);
}

// The scales that these bytes stand for, in the modes that have no biases.
MK_INLINE inline Vec scales_of(Words bytes) {
  const Vec scales = kMode == Mode::nvfp4 ? from_fp8(bytes) : Vec(bytes << 23);
  return kIsFp4 ? scales / 2 : scales;
}

MK_INLINE inline Vec biases_of(Vec scales) { return kIsFp4 ? -12 * scales : Vec{}; }

// The number of the 4-bit float in each byte.
MK_INLINE inline Words fp4_numbers(Words codes) {
  alignas(16) static constexpr uint8_t kNumbers[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                       12, 11, 10, 9,  8,  6,  4,  0};
#if defined(MK_AVX512)
  const __m512i table = _mm512_broadcast_i32x4(_mm_load_si128((const __m128i*)kNumbers));
  return Words(_mm512_shuffle_epi8(table, __m512i(codes)));
#elif defined(MK_AVX2)
  const __m256i table = _mm256_broadcastsi128_si256(_mm_load_si128((const __m128i*)kNumbers));
  return Words(_mm256_shuffle_epi8(table, __m256i(codes)));
#elif defined(MK_NEON)
  return Words(vqtbl1q_u8(vld1q_u8(kNumbers), uint8x16_t(codes)));
#else
  const Bytes size = Bytes(codes) & 7;
  const Bytes doubled = size + (Bytes(size > 4) & (size - 4)) + (Bytes(size == 7) & 2);
  return Words(Bytes(codes) > 7 ? kNumbers[0] - doubled : kNumbers[0] + doubled);
#endif
}

// The numbers of one code in each lane.
MK_INLINE inline Vec numbers_of(Words codes) {
  if constexpr (kMode == Mode::mxfp8) return from_fp8(codes);
  return floats_of(kIsFp4 ? fp4_numbers(codes) & 255 : codes);
}

MK_INLINE inline Quad numbers_of_quad(QuadWords codes) {
  using QuadInts = int32_t __attribute__((vector_size(sizeof(Quad))));
  if constexpr (kMode == Mode::affine) return __builtin_convertvector(QuadInts(codes), Quad);
  const Vec numbers = numbers_of(Words{codes[0], codes[1], codes[2], codes[3]});
  return Quad{numbers[0], numbers[1], numbers[2], numbers[3]};
}

// The `count` bits from bit `first` on, and then others, of words that lie `pitch` apart.
MK_INLINE inline Words bits_from(const Words* words, int pitch, uint32_t first, uint32_t count) {
  const uint32_t shift = first % 32;
  const Words* word = words + first / 32 * pitch;
  if (32 % kBits == 0 || shift + count <= 32) return *word >> shift;
  return *word >> shift | word[pitch] << (32 - shift);
}

// How a run of codes becomes the kVectors vectors that `Math` multiplies.
template <typename Math>
struct Unpacking {
  static constexpr int kInWord = Math::kInWord, kVectors = kRun / kInWord;
  static constexpr int kWidth = 32 / kInWord;  // the bits of a number
  // If codes fill those bits evenly, one shift and one mask cut several out of a word. They are
  // then so many codes apart. Otherwise they are neighbours.
  static constexpr int kApart = kWidth % kBits == 0 ? kWidth / kBits : 1;

  // The code that is number i in the words of vector j.
  static constexpr int code_at(int j, int i) {
    return (j / kApart * kInWord + i) * kApart + j % kApart;
  }

  MK_INLINE static Words vector(const Words* run, int pitch, int j) {
    const Words bits = bits_from(run, pitch, code_at(j, 0) * kBits, kInWord * kBits);
    if constexpr (kInWord == 1) return Words(numbers_of(bits & kCodeMask));
    constexpr uint32_t kOnes = kInWord == 2 ? 0x10001 : 0x1010101;
    Words codes{};
    if constexpr (kWidth % kBits == 0) {
      codes = bits & (kCodeMask * kOnes);
    } else {
      MK_UNROLL
      for (int i = 0; i < kInWord; ++i) {
        codes |= bits << i * (kWidth - kBits) & kCodeMask << i * kWidth;
      }
    }
    if constexpr (kIsFp4) return fp4_numbers(codes) & (255 * kOnes);
    return Math::kHasSignedCodes ? codes ^ (128 * kOnes) : codes;
  }
};

// The fastest kinds of product for these codes, with activations of at least 8 and 16 bits.
using EightBits = std::conditional_t<kMode == Mode::mxfp8, FloatMath, ByteMath<kLargestNumber>>;
using SixteenBits = std::conditional_t<kMode == Mode::mxfp8, FloatMath, ShortMath>;

}  // namespace mk
