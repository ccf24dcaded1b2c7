// Small matrix products, tiled so that their sums stay in AVX2's sixteen registers.
//
// They round the rows of a result up to whole tiles, so operands must have room for that.
#pragma once

#include "simd.h"

namespace mk {

// R rows of kPanel sums, in registers.
template <int R>
struct Tile {
  // += a[R][depth] @ b[depth][kPanel]
  MK_INLINE void add(Matrix a, Matrix b, int64_t depth) {
    _Pragma("GCC unroll 2")
    for (int64_t i = 0; i < depth; ++i) {
      each([&](Vec& total, int r, int j) MK_INLINE { total += a[r][i] * load(b[i] + j); });
    }
  }

  // += a[depth][R]^T @ b[depth][kPanel]
  MK_INLINE void add_transposed(Matrix a, Matrix b, int64_t depth) {
    _Pragma("GCC unroll 2")
    for (int64_t i = 0; i < depth; ++i) {
      each([&](Vec& total, int r, int j) MK_INLINE { total += a[i][r] * load(b[i] + j); });
    }
  }

  // += a[R][R] @ b[R][kPanel], for a lower triangular a. The terms above the diagonal are left
  // out, because even a zero there would carry a NaN in b to the rows before it.
  MK_INLINE void add_lower(Matrix a, Matrix b) {
    MK_UNROLL
    for (int i = 0; i < R; ++i) {
      each([&](Vec& total, int r, int j) MK_INLINE {
        if (r >= i) total += a[r][i] * load(b[i] + j);
      });
    }
  }

  MK_INLINE void scale_rows(const float* factors) {
    each([&](Vec& total, int r, int) MK_INLINE { total *= factors[r]; });
  }

  MK_INLINE void load_from(Matrix from) {
    each([&](Vec& total, int r, int j) MK_INLINE { total = load(from[r] + j); });
  }

  MK_INLINE void store_to(Matrix to) {
    each([&](Vec& total, int r, int j) MK_INLINE { store(to[r] + j, total); });
  }

  MK_INLINE void add_to(Matrix to) {
    each([&](Vec& total, int r, int j) MK_INLINE { store(to[r] + j, load(to[r] + j) + total); });
  }

  // Each column of `to` is first multiplied by its factor.
  MK_INLINE void add_to_scaled(Matrix to, const float* factors) {
    each([&](Vec& total, int r, int j)
             MK_INLINE { store(to[r] + j, load(to[r] + j) * load(factors + j) + total); });
  }

 private:
  template <typename Visit>
  MK_INLINE void each(Visit visit) {
    MK_UNROLL
    for (int r = 0; r < R; ++r) {
      MK_UNROLL
      for (int j = 0; j < kVecs; ++j) visit(totals_[r][j], r, j * kLanes);
    }
  }

  Vec totals_[R][kVecs] = {};
};

// out[rows][kPanel] = a[rows][depth] @ b[depth][kPanel], six rows at a time.
inline void multiply_panel(Matrix a, int64_t rows, Matrix b, int64_t depth, Matrix out) {
  for (int64_t first = 0; first < rows; first += 6) {
    Tile<6> tile;
    tile.add(a.from(first, 0), b, depth);
    tile.store_to(out.from(first, 0));
  }
}

// The same, with each run of 32 terms summed apart, so that less rounding error builds up.
inline void multiply_panel_accurately(Matrix a, int64_t rows, Matrix b, int64_t depth, Matrix out) {
  constexpr int64_t kRun = 32;
  for (int64_t first = 0; first < rows; first += 6) {
    for (int64_t done = 0; done < depth; done += kRun) {
      Tile<6> tile;
      tile.add(a.from(first, done), b.from(done, 0), depth - done < kRun ? depth - done : kRun);
      if (done == 0) {
        tile.store_to(out.from(first, 0));
      } else {
        tile.add_to(out.from(first, 0));
      }
    }
  }
}

// out[rows][columns] = a[rows][depth] @ b[columns][depth]^T, in tiles of 3 by 4.
inline void multiply_transposed(Matrix a, int64_t rows, Matrix b, int64_t columns, int64_t depth,
                                Matrix out) {
  for (int64_t column = 0; column < columns; column += 4) {
    for (int64_t row = 0; row < rows; row += 3) {
      Vec total[3][4] = {};
      for (int64_t i = 0; i < depth; i += kLanes) {
        Vec left[3];
        MK_UNROLL
        for (int r = 0; r < 3; ++r) left[r] = in_register(load(a[row + r] + i));
        MK_UNROLL
        for (int c = 0; c < 4; ++c) {
          const Vec right = in_register(load(b[column + c] + i));
          MK_UNROLL
          for (int r = 0; r < 3; ++r) total[r][c] += left[r] * right;
        }
      }
      MK_UNROLL
      for (int r = 0; r < 3; ++r) store(out[row + r] + column, sums(total[r]));
    }
  }
}

// to[4][kPanel] = start(r, j) + a[depth][4]^T @ b[depth][kPanel]
template <typename Start>
inline void update_tile(Start start, Matrix a, Matrix b, int64_t depth, Matrix to) {
  Vec total[4][kVecs];
  MK_UNROLL
  for (int r = 0; r < 4; ++r) {
    MK_UNROLL
    for (int j = 0; j < kVecs; ++j) total[r][j] = start(r, j * kLanes);
  }
  for (int64_t i = 0; i < depth; ++i) {
    MK_UNROLL
    for (int j = 0; j < kVecs; ++j) {
      const Vec right = in_register(load(b[i] + j * kLanes));
      MK_UNROLL
      for (int r = 0; r < 4; ++r) total[r][j] += a[i][r] * right;
    }
  }
  MK_UNROLL
  for (int r = 0; r < 4; ++r) {
    MK_UNROLL
    for (int j = 0; j < kVecs; ++j) store(to[r] + j * kLanes, total[r][j]);
  }
}

}  // namespace mk
