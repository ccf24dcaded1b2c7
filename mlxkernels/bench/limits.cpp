// The two loops with which limits.py measures one core: reading memory, and 8-bit dot products.
#include <cstdint>

#if defined(__SSSE3__)
#include <immintrin.h>
#define IN_REGISTER "+v"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define IN_REGISTER "+w"
#endif

namespace {

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#define X86(name) _mm256_##name
#else
constexpr int kBytes = 16;
#define X86(name) _mm_##name
#endif

using Vec = long long __attribute__((vector_size(kBytes)));

#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int kProducts = 2 * kBytes;
#elif defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
constexpr int kProducts = kBytes / 2;
#else
constexpr int kProducts = kBytes;
#endif

// Adds kProducts products of bytes to the total, in the fastest way that this CPU's vectors have.
Vec add_products(Vec total, Vec x) {
#if (defined(__AVX512VNNI__) && defined(__AVX512BW__)) || defined(__AVXVNNI__)
  return X86(dpbusd_epi32)(total, x, x);
#elif defined(__SSSE3__)
  return X86(add_epi16)(total, X86(maddubs_epi16)(x, x));
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  return Vec(vmmlaq_s32(int32x4_t(total), int8x16_t(x), int8x16_t(x)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Vec(vdotq_s32(int32x4_t(total), int8x16_t(x), int8x16_t(x)));
#else
  return Vec(vmlal_high_s8(int16x8_t(total), int8x16_t(x), int8x16_t(x)));
#endif
}

}  // namespace

// Returns how many products it took. Twelve sums hide the latency of each.
extern "C" __attribute__((visibility("default"))) int64_t multiply(int64_t turns) {
  Vec totals[12] = {}, x = {};
  for (int64_t turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 12
    for (Vec& total : totals) {
      total = add_products(total, x);
      asm volatile("" : IN_REGISTER(total), IN_REGISTER(x));  // so that none is optimised away
    }
  }
  return turns * 12 * kProducts;
}

// Fetches every cache line. A core has more of them under way if it reads several streams.
extern "C" __attribute__((visibility("default"))) int64_t fetch(const volatile char* data,
                                                                int64_t size, int64_t streams,
                                                                int64_t passes) {
  const int64_t length = size / streams / 64 * 64;
  for (int64_t pass = 0; pass < passes; ++pass) {
    for (int64_t i = 0; i < length; i += 64) {
      for (int64_t stream = 0; stream < streams; ++stream) (void)+data[stream * length + i];
    }
  }
  return passes * streams * length;
}
