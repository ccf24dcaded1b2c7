// Shuffles of float vectors, and the reductions across lanes that a softmax needs.
#pragma once

#include <utility>

#include "simd.h"

namespace mk {

template <typename Map, size_t... I>
MK_INLINE inline Vec picked(Vec a, Vec b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Map::of(I)...);
#else
  using Places = uint32_t __attribute__((vector_size(sizeof(Vec))));
  return __builtin_shuffle(a, b, Places{Map::of(I)...});
#endif
}

// Lane i is lane Map::of(i) of `a` followed by `b`. AVX2 has shorter ways for floats than for
// words.
template <typename Map>
MK_INLINE inline Vec picked(Vec a, Vec b) {
  return picked<Map>(a, b, std::make_index_sequence<kLanes>());
}

// It passes over a NaN in `x`.
inline Vec greater(Vec x, Vec most) { return x > most ? x : most; }

template <int Distance>
struct Opposite {
  static constexpr uint32_t of(size_t lane) { return lane ^ Distance; }
};

// The greatest lane, in every lane.
template <int Distance = kLanes / 2>
inline Vec greatest(Vec x) {
  x = greater(picked<Opposite<Distance>>(x, x), x);
  if constexpr (Distance > 1) return greatest<Distance / 2>(x);
  return x;
}

// In each span of lanes, the even or the odd units of `a` and then those of `b`.
template <int Unit, int Span, int Odd>
struct EveryOther {
  static constexpr uint32_t of(size_t lane) {
    const size_t unit = lane % Span / Unit * 2 + Odd, place = unit * Unit + lane % Unit;
    return place / Span * kLanes + lane / Span * Span + place % Span;
  }
};

// Lane i is the sum of vector i. The first rounds stay within 128 bits, where shuffles are cheap.
template <int Count = kLanes>
MK_INLINE inline Vec sum_each(const float* vectors) {
  if constexpr (Count == 1) {
    return load(vectors);
  } else {
    constexpr int kUnit = Count <= 4 ? 1 : 4, kSpan = Count <= 4 ? 4 : kLanes;
    const Vec a = sum_each<Count / 2>(vectors);
    const Vec b = sum_each<Count / 2>(vectors + Count / 2 * kLanes);
    return picked<EveryOther<kUnit, kSpan, 0>>(a, b) + picked<EveryOther<kUnit, kSpan, 1>>(a, b);
  }
}

}  // namespace mk
