// A row of `Size` floats that `Lanes` lanes share, as the sequential kernels keep their states.
//
// The lanes take runs of up to eight neighbours in turn, so each lane's loads are wide, and those
// of neighbouring lanes lie side by side. `part` is a lane's place among those of its row.
#include "basics.h"

namespace mk {

// If the lanes do not divide the row, the elements past its end are zero.
template <int Size, int Lanes>
struct Share {
  enum {
    kCount = (Size + Lanes - 1) / Lanes,
    kRun = Size % Lanes == 0 ? widest_run(Size / Lanes, 8) : 1
  };
  float at[kCount];
};

// The place in the row of a share's element i.
template <int Size, int Lanes>
inline int place_in_row(int part, int i) {
  constexpr int Length = Share<Size, Lanes>::kRun;
  return (i / Length * Lanes + part) * Length + i % Length;
}

template <int Size, int Lanes, typename Pointer>
MK_INLINE Share<Size, Lanes> load_share(Pointer row, int part) {
  typedef Share<Size, Lanes> Result;
  Result share;
  MK_UNROLL
  for (int i = 0; i < Result::kCount; i += Result::kRun) {
    const int start = place_in_row<Size, Lanes>(part, i);
    const bool inside = Size % Lanes == 0 || start < Size;
    const auto run = load_run<Result::kRun>(row + (inside ? start : 0));
    MK_UNROLL
    for (int j = 0; j < Result::kRun; ++j) share.at[i + j] = inside ? run.at[j] : 0.0f;
  }
  return share;
}

template <int Size, int Lanes>
MK_INLINE void store_share(Share<Size, Lanes> share, device float* row, int part) {
  MK_UNROLL
  for (int i = 0; i < Share<Size, Lanes>::kCount; ++i) {
    const int at = place_in_row<Size, Lanes>(part, i);
    if (Size % Lanes == 0 || at < Size) row[at] = share.at[i];
  }
}

// This lane's part of a dot product.
template <int Size, int Lanes>
MK_INLINE float partial_dot(Share<Size, Lanes> a, Share<Size, Lanes> b) {
  float total = 0.0f;
  MK_UNROLL
  for (int i = 0; i < Share<Size, Lanes>::kCount; ++i) total += a.at[i] * b.at[i];
  return total;
}

// to += factor * x
template <int Size, int Lanes>
MK_INLINE void add_scaled(thread Share<Size, Lanes>& to, float factor, Share<Size, Lanes> x) {
  MK_UNROLL
  for (int i = 0; i < Share<Size, Lanes>::kCount; ++i) to.at[i] += factor * x.at[i];
}

// The row that a lane has a share of, when simdgroups take `count` rows in turn. Lanes past the
// last row stay for the shuffles: they repeat that row, and must store nothing.
struct Seat {
  int row, part;
  bool is_real;
};

template <int Lanes>
inline Seat seat_of(uint simdgroup, uint lane, int count) {
  const int row = int(simdgroup * (32 / Lanes) + lane / Lanes);
  return Seat{metal::min(row, count - 1), int(lane % Lanes), row < count};
}

}  // namespace mk
