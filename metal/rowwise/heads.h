// The RMS norm and the RoPE of one head, which one simdgroup holds.
//
// A head has `Pairs` pairs of channels that turn, and then the channels that do not. The lanes take
// the pairs in turn, and then those others.
#include "../basics.h"

namespace mk {

// Elements that lie `step` apart.
template <typename Pointer>
struct Spaced {
  Pointer first;
  ulong step;
};

template <typename Pointer>
MK_INLINE Spaced<Pointer> spaced(Pointer first, ulong step) {
  return Spaced<Pointer>{first, step};
}

template <typename Pointer>
MK_INLINE float read(Spaced<Pointer> from, uint index) {
  return static_cast<float>(from.first[index * from.step]);
}

// A number that is more exact than one float: the sum of these two.
struct Exact {
  float high, low;
};

// The whole turns that a pair makes from one position to the next. `table` holds the periods, and
// `scale` is the positions' over two pi. Or else it holds each rate, as two words of 24 bits.
template <bool HasPeriods, typename Table>
MK_INLINE Exact rate_of(Table table, uint pair, Exact scale) {
  constexpr float kWord = 1.0f / (1 << 24);
  if (!HasPeriods) {
    return Exact{read(table, 2 * pair) * kWord, read(table, 2 * pair + 1) * kWord * kWord};
  }
  const float period = read(table, pair), high = scale.high / period;
  const float missing = metal::fma(-high, period, scale.high) + scale.low;
  return Exact{high, finite_or_zero(missing / period)};  // an infinite period never turns
}

// Whole turns are taken off before anything is rounded, so a far position loses no accuracy.
MK_INLINE float angle_at(float position, Exact rate) {
  const float whole = metal::rint(position * rate.high);
  return 6.2831853071795865f * (metal::fma(position, rate.high, -whole) + position * rate.low);
}

// A lane's channels. One that lies past the head's end repeats the last, and is never stored.
template <int D, int Pairs, bool Traditional>
struct Head {
  enum { kTurning = 2 * ((Pairs + 31) / 32), kCount = kTurning + (D - 2 * Pairs + 31) / 32 };
  float at[kCount];

  static MK_INLINE bool exists(int i, uint lane) {
    if (i < kTurning) return 32 * (i / 2) + lane < uint(Pairs);
    return 2 * Pairs + 32 * (i - kTurning) + lane < uint(D);
  }

  static MK_INLINE uint pair(int i, uint lane) {
    return metal::min(32 * (i / 2) + lane, uint(Pairs - 1));
  }

  static MK_INLINE uint channel(int i, uint lane) {
    if (i >= kTurning) return metal::min(2 * Pairs + 32 * (i - kTurning) + lane, uint(D - 1));
    return Traditional ? 2 * pair(i, lane) + i % 2 : pair(i, lane) + i % 2 * Pairs;
  }
};

template <typename Channels, typename From>
MK_INLINE Channels load_head(From from, uint lane) {
  Channels head;
  MK_UNROLL
  for (int i = 0; i < Channels::kCount; ++i) head.at[i] = read(from, Channels::channel(i, lane));
  return head;
}

template <int D, bool Weighted, typename Channels, typename Weight>
MK_INLINE Channels normed_head(Channels head, Weight weight, float eps, uint lane) {
  float squares = 0.0f;
  MK_UNROLL
  for (int i = 0; i < Channels::kCount; ++i) {
    squares += Channels::exists(i, lane) ? head.at[i] * head.at[i] : 0.0f;
  }
  const float factor = metal::precise::rsqrt(simd_sum(squares) / D + eps);
  MK_UNROLL
  for (int i = 0; i < Channels::kCount; ++i) {
    head.at[i] *= Weighted ? factor * read(weight, Channels::channel(i, lane)) : factor;
  }
  return head;
}

template <bool HasPeriods, typename Channels, typename Table>
MK_INLINE Channels turned_head(Channels head, int position, Table table, Exact scale, uint lane) {
  MK_UNROLL
  for (int i = 0; i < Channels::kTurning; i += 2) {
    const Exact rate = rate_of<HasPeriods>(table, Channels::pair(i, lane), scale);
    const float angle = angle_at(float(position), rate);
    const float cosine = metal::fast::cos(angle), sine = metal::fast::sin(angle);
    const float a = head.at[i], b = head.at[i + 1];
    head.at[i] = a * cosine - b * sine;
    head.at[i + 1] = a * sine + b * cosine;
  }
  return head;
}

}  // namespace mk
