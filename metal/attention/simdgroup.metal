// Attention on simdgroup_matrix, straight from the pages, with an online softmax.
//
// Grid: x lane, y split and tile, z batch row and key head. A row is a query token and one of the
// key head's G query heads. A simdgroup owns 8 * R rows and one split of their keys, which it takes
// eight at a time. It never talks to another.
//
// Channels are permuted within each run of 32, in q and in the output alike: a lane's two columns
// of four consecutive tiles are eight consecutive channels, which is one word of 4-bit codes.
//
// With Split, y is [splits, B, Tq, H, Dv] and not yet normalised, and lse holds each row's greatest
// score and sum of weights.
#include "pages.h"

// ---- Kernel body. MLX writes the signature. ----
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const int Tq = q_shape[1], H = q_shape[2], G = H / kv_heads, count = Tq * G;
const int b = thread_position_in_grid.z / kv_heads, h = thread_position_in_grid.z % kv_heads;
const int tiles = (count + 8 * R - 1) / (8 * R), split = thread_position_in_grid.y / tiles;
const int first_row = thread_position_in_grid.y % tiles * (8 * R), octet = 4 * cell.column;
constexpr int kKeyTiles = (D + 31) / 32 * 4, kValueTiles = (Dv + 31) / 32 * 4;

mk::Tile queries[R][kKeyTiles], sums[R][kValueTiles];  // the queries are transposed
int starts[R], stops[R], lowest = 2147483647, highest = 0;
float top[R], total[R];
MK_UNROLL
for (int r = 0; r < R; ++r) {
  const int row = first_row + 8 * r + cell.row;
  const size_t token = size_t(b) * Tq + row / G;
  starts[r] = row < count ? ranges[2 * token] : 0;
  stops[r] = row < count ? ranges[2 * token + 1] : 0;
  if (starts[r] < stops[r]) {
    lowest = metal::min(lowest, starts[r]);
    highest = metal::max(highest, stops[r]);
  }
  top[r] = mk::kLowest;
  total[r] = 0.0f;
  MK_UNROLL
  for (int n = 0; n < kKeyTiles; ++n) {
    const int channel = n / 4 * 32 + cell.row / 2 * 8 + n % 4 * 2 + cell.row % 2;
    MK_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int column = first_row + 8 * r + cell.column + i;
      const size_t at = ((size_t(b) * Tq + column / G) * H + h * G + column % G) * D + channel;
      queries[r][n].thread_elements()[i] = mk::read_if(column < count && channel < D, q, at);
    }
  }
  MK_UNROLL
  for (int n = 0; n < kValueTiles; ++n) sums[r][n] = mk::tile_of(0.0f, 0.0f);
}
highest = simd_max(highest);
lowest = metal::min(simd_min(lowest), highest);
const int length = ((highest - lowest + splits - 1) / splits + 7) / 8 * 8;
const int start = lowest + split * length, stop = metal::min(start + length, highest);

for (int first = start; first < stop; first += 8) {
  const int position = first + cell.row;
  const bool wanted = position < stop;
  const int page = pages > 0 && wanted ? table[size_t(b) * pages + position / page_size] : b;
  const mk::Address at = {page, position % page_size, h, heads_first != 0, wanted};

  mk::Tile products[R];  // [key][row]
  MK_UNROLL
  for (int r = 0; r < R; ++r) products[r] = mk::tile_of(0.0f, 0.0f);
  MK_UNROLL
  for (int n = 0; n < kKeyTiles; n += 4) {
    float x[8];
    mk::read_octet<D, Bits, Fp8, Group>(x, at, 8 * n + octet, k, k_strides, k_scales,
                                        k_scales_strides, k_biases, k_biases_strides);
    MK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const mk::Tile keys = mk::tile_of(x[2 * i], x[2 * i + 1]);
      MK_UNROLL
      for (int r = 0; r < R; ++r)
        products[r] = mk::multiply_add(keys, queries[r][n + i], products[r]);
    }
  }

  mk::Tile weights[R];
  MK_UNROLL
  for (int r = 0; r < R; ++r) {
    const mk::Tile raw = mk::transposed(products[r], cell);
    float scores[2];
    MK_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int key = first + cell.column + i;
      const float scaled = mk::element(raw, i) * scale;
      const float capped =
          softcap > 0.0f ? softcap * metal::precise::tanh(scaled / softcap) : scaled;
      scores[i] = key >= starts[r] && key < metal::min(stops[r], stop) ? capped : -INFINITY;
    }
    const float most = metal::max(top[r], mk::row_max(metal::max(scores[0], scores[1])));
    const float kept = metal::precise::exp(top[r] - most);
    weights[r] =
        mk::tile_of(metal::precise::exp(scores[0] - most), metal::precise::exp(scores[1] - most));
    total[r] = total[r] * kept + mk::element(weights[r], 0) + mk::element(weights[r], 1);
    top[r] = most;
    if (simd_min(kept) < 1.0f) {  // rare after the first few keys
      MK_UNROLL
      for (int n = 0; n < kValueTiles; ++n) sums[r][n] = mk::scaled(sums[r][n], kept);
    }
  }

  MK_UNROLL
  for (int n = 0; n < kValueTiles; n += 4) {
    float x[8];
    mk::read_octet<Dv, Bits, Fp8, Group>(x, at, 8 * n + octet, v, v_strides, v_scales,
                                         v_scales_strides, v_biases, v_biases_strides);
    MK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const mk::Tile values = mk::tile_of(x[2 * i], x[2 * i + 1]);
      MK_UNROLL
      for (int r = 0; r < R; ++r)
        sums[r][n + i] = mk::multiply_add(weights[r], values, sums[r][n + i]);
    }
  }
}

MK_UNROLL
for (int r = 0; r < R; ++r) {
  const float whole = mk::row_sum(total[r]), divisor = Split || whole == 0.0f ? 1.0f : whole;
  const int row = first_row + 8 * r + cell.row;
  const size_t at = ((size_t(split) * q_shape[0] + b) * Tq + row / G) * H + h * G + row % G;
  MK_UNROLL
  for (int n = 0; n < 2 * kValueTiles; ++n) {
    const int channel = n / 8 * 32 + octet + n % 8;
    const float value = mk::element(sums[r][n / 2], n % 2) / divisor;
    if (row < count && channel < Dv) y[at * Dv + channel] = static_cast<Element>(value);
  }
  if (row < count && cell.column == 0) {
    if (Split) {
      lse[2 * at] = top[r];
      lse[2 * at + 1] = whole;
    } else {
      lse[at] = top[r] + metal::precise::log(whole);
    }
  }
}
