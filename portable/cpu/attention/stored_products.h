// Products of one to four rows with keys or values as they are stored, decoded in registers.
//
// A format reads a pair of vectors at a time, with the channels in the order that is cheapest to
// unpack: `channel(i)` is the one in place i. Queries are put into that order beforehand, and sums
// are put back from it.
#pragma once

#include "attention/pages.h"
#include "attention/shuffles.h"

namespace mk {

constexpr int kPair = 2 * kLanes;  // channels
constexpr int kBandRows = 4;       // that share one reading of a block
constexpr int kMostKeys = 64;      // in a block

// One key or value. It has a scale and a bias for each 2^log2_pairs pairs.
struct StoredRow {
  const char* data;
  const float *scales, *biases;
  size_t log2_pairs;
};

// Up to kMostKeys neighbouring keys or values of one head.
struct Block {
  StoredRow first;
  int64_t stride, groups;  // the bytes and the scales from one row to the next
  size_t count, pairs;

  StoredRow after(StoredRow row, int64_t rows = 1) const {
    return {row.data + rows * stride, row.scales + rows * groups, row.biases + rows * groups,
            row.log2_pairs};
  }
};

// Strides that the compiler knows leave the loops with few pointers.
using QueryPairs = float[kBandRows][kPair];
using Lanes = float[kMostKeys][kLanes];
using Weights = float[kMostKeys];

// Asks for the next block a little at a time, so that memory is busy during the arithmetic.
struct Prefetcher {
  const char* next;
  int64_t step;

  MK_INLINE void advance(int steps) {
    __builtin_prefetch(next, 0, 2);
    next += steps * step;
  }
};

// Float32 or float16, in the order of the channels.
template <typename Element>
struct Floats {
  static constexpr int kBytes = kPair * sizeof(Element);

  static constexpr uint32_t channel(size_t place) { return place; }

  MK_INLINE static void read(StoredRow row, size_t p, Vec* pair) {
    const Element* from = reinterpret_cast<const Element*>(row.data) + p * kPair;
    pair[0] = widened(from);
    pair[1] = widened(from + kLanes);
  }
};

// A pair comes from the low and the high halves of a few words, which are repeated across a vector.
template <int Bits>
struct Packed {
  static constexpr int kBytes = kPair * Bits / 8, kWords = kBytes / 4;

  static constexpr uint32_t channel(size_t place) {
    return place % kWords * (32 / Bits) + place / kWords;
  }

  MK_INLINE static Words words(StoredRow row, size_t p) {
    const char* from = row.data + p * kBytes;
    if constexpr (kWords == kLanes) {
      return load_words(from);
    } else if constexpr (kWords == 2) {
      using Longs = uint64_t __attribute__((vector_size(sizeof(Vec))));
      uint64_t both;
      std::memcpy(&both, from, sizeof both);
      return Words(Longs{} + both);
#if defined(__AVX512F__) && !defined(MK_LANES)
    } else if constexpr (kWords == 8) {
      return Words(_mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i*)from)));
    } else if constexpr (kWords == 4) {
      return Words(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)from)));
#elif defined(__AVX2__) && !defined(MK_LANES)
    } else if constexpr (kWords == 4) {
      return Words(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from)));
#endif
    } else {
      return repeated(reinterpret_cast<const uint32_t*>(from), EveryLane());
    }
  }

  template <size_t... I>
  MK_INLINE static Words repeated(const uint32_t* from, std::index_sequence<I...>) {
    return Words{from[I % kWords]...};
  }
};

struct Bfloats : Packed<16> {
  MK_INLINE static void read(StoredRow row, size_t p, Vec* pair) {
    const Words both = Words(in_register(Vec(words(row, p))));
    pair[0] = Vec(both << 16);
    pair[1] = Vec(both & 0xffff0000);
  }
};

template <int Bits, bool Fp8>
struct Quantized : Packed<Bits> {
  struct Shift {
    static constexpr uint32_t of(size_t lane) { return lane / Packed<Bits>::kWords * Bits; }
  };

  MK_INLINE static void read(StoredRow row, size_t p, Vec* pair) {
    const Words low = Packed<Bits>::words(row, p) >> numbered<Shift>(EveryLane());
    const float scale = row.scales[p >> row.log2_pairs], bias = row.biases[p >> row.log2_pairs];
    decode_lanes<Bits, Fp8>(Ints(low), scale, bias, pair[0]);
    decode_lanes<Bits, Fp8>(Ints(low >> 16), scale, bias, pair[1]);
  }
};

template <typename Format, int Half>
struct ToStoredOrder {
  static constexpr uint32_t of(size_t lane) { return Format::channel(Half * kLanes + lane); }
};

template <typename Format, int Half>
struct ToChannelOrder {
  static constexpr uint32_t of(size_t lane) {
    uint32_t place = 0;
    while (Format::channel(place) != Half * kLanes + lane) ++place;
    return place;
  }
};

// Writes a query as row r of a band.
template <typename Format>
void put_in_stored_order(const float* query, int64_t pairs, QueryPairs* band, int64_t r) {
  for (int64_t p = 0; p < pairs; ++p) {
    const Vec low = load(query + p * kPair), high = load(query + p * kPair + kLanes);
    store(band[p][r], picked<ToStoredOrder<Format, 0>>(low, high));
    store(band[p][r] + kLanes, picked<ToStoredOrder<Format, 1>>(low, high));
  }
}

// Leaves a vector for each row and key, whose lanes add up to their dot product. It takes two keys
// at a time, and repeats the last if their number is odd.
template <typename Format, int R>
void multiply_keys(const Block& block, const QueryPairs* q, Lanes* lanes, Prefetcher& prefetcher) {
  const Block keys = block;  // copies stay in registers
  Prefetcher ahead = prefetcher;
  if (keys.pairs == 0) __builtin_unreachable();  // spares each key a test
  StoredRow key = keys.first;
  for (size_t j = 0; j < keys.count; j += 2, key = keys.after(key, 2)) {
    const StoredRow second = j + 1 < keys.count ? keys.after(key) : key;
    Vec totals[2][R] = {};
    for (size_t p = 0; p < keys.pairs; ++p) {
      Vec k[2][2];
      Format::read(key, p, k[0]);
      Format::read(second, p, k[1]);
      if (2 * Format::kBytes > 64) ahead.advance(1);
      ahead.advance(2 * Format::kBytes > 64 ? 1 : 2);
      MK_UNROLL
      for (int half = 0; half < 2; ++half) {
        MK_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec query = in_order(load(q[p][r] + half * kLanes));
          totals[0][r] += query * k[0][half];
          totals[1][r] += query * k[1][half];
        }
      }
    }
    MK_UNROLL
    for (int r = 0; r < R; ++r) {
      store(lanes[r][j], totals[0][r]);
      store(lanes[r][j + 1], totals[1][r]);
    }
  }
  prefetcher = ahead;
}

// sums = sums * kept + weights @ values. Summing a block apart keeps a long sum accurate.
template <typename Format, int R>
void add_values(const Block& block, const Weights* weights, const float* kept, Matrix sums,
                Prefetcher& prefetcher) {
  const Block values = block;
  Prefetcher ahead = prefetcher;
  for (size_t p = 0; p < values.pairs; ++p) {
    Vec totals[R][2] = {};
    StoredRow value = values.first;
    _Pragma("GCC unroll 2")
    for (size_t j = 0; j < values.count; ++j, value = values.after(value)) {
      Vec v[2];
      Format::read(value, p, v);
      ahead.advance(1);
      MK_UNROLL
      for (int r = 0; r < R; ++r) {
        totals[r][0] += weights[r][j] * v[0];
        totals[r][1] += weights[r][j] * v[1];
      }
    }
    MK_UNROLL
    for (int r = 0; r < R; ++r) {
      float *const low = sums[r] + p * kPair, *const high = low + kLanes;
      const Vec a = totals[r][0], b = totals[r][1];
      store(low, load(low) * kept[r] + picked<ToChannelOrder<Format, 0>>(a, b));
      store(high, load(high) * kept[r] + picked<ToChannelOrder<Format, 1>>(a, b));
    }
  }
  prefetcher = ahead;
}

// The functions of one format. Those for R rows are at R - 1.
struct StoredProducts {
  void (*reorder)(const float*, int64_t, QueryPairs*, int64_t);
  void (*keys[kBandRows])(const Block&, const QueryPairs*, Lanes*, Prefetcher&);
  void (*values[kBandRows])(const Block&, const Weights*, const float*, Matrix, Prefetcher&);
};

template <typename F>
constexpr StoredProducts kProductsOf = {
    put_in_stored_order<F>,
    {multiply_keys<F, 1>, multiply_keys<F, 2>, multiply_keys<F, 3>, multiply_keys<F, 4>},
    {add_values<F, 1>, add_values<F, 2>, add_values<F, 3>, add_values<F, 4>}};

inline const StoredProducts& products_for(Format format, Dtype dtype) {
  if (format.bits == 4) return kProductsOf<Quantized<4, false>>;
  if (format.fp8) return kProductsOf<Quantized<8, true>>;
  if (format.bits == 8) return kProductsOf<Quantized<8, false>>;
  if (dtype == Dtype::kBfloat16) return kProductsOf<Bfloats>;
  if (dtype == Dtype::kFloat16) return kProductsOf<Floats<Float16>>;
  return kProductsOf<Floats<float>>;
}

}  // namespace mk
