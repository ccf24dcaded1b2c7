// The two products of attention, on tiles that are decoded straight from the pages.
//
// The four lanes of a tile's row read four runs of one key, side by side, and each pair of channels
// of a run goes to another tile. So channels are permuted, in the queries and the sums alike.
#include "../tiles.h"
#include "non_finite.h"
#include "pages.h"

namespace mk {

// The channels in each of `parts` equal parts of a row, padded to four runs of eight.
constexpr int share_of(int width, int parts) {
  return (width + 32 * parts - 1) / (32 * parts) * 32;
}

// The longest run of up to `most` channels, of which four at a time fill a share evenly.
constexpr int run_for(int share, int most) {
  return share % 128 == 0 && most >= 32 ? 32 : share % 64 == 0 && most >= 16 ? 16 : 8;
}

// Where the transposed tiles of the queries keep this row's channel.
template <int R, int Length>
inline int query_index(int row, int channel) {
  const int tile = channel / (4 * Length) * (Length / 2) + channel % Length / 2;
  const int row_in_tile = channel / Length % 4 * 2 + channel % 2;
  return (tile * R + row / 8) * 64 + row_in_tile * 8 + row % 8;
}

// Copies every `Lanes`th run of eight channels of a query, from run `part` on.
template <int D, int R, int Length, int Lanes, typename Query, typename Pointer>
MK_INLINE void share_query(threadgroup Query* queries, Pointer from, long step, int row, int part) {
  const Rows<Pointer> query = {from, 0, 0, step};
  const Store<Pointer, Pointer, Pointer> store = {query, query, query, step == 1};
  for (int first = 8 * part; first < share_of(D, 1); first += 8 * Lanes) {
    StoredRun<Query, D, 8, 0, false, D> run = {};
    read_run(run, store, Place{0, 0}, first);
    const int at = query_index<R, Length>(row, first);
    MK_UNROLL
    for (int i = 0; i < 8; ++i)
      queries[at + query_index<R, Length>(0, i)] = static_cast<Query>(channel_of(run, first, i));
  }
}

// products[r] = eight keys @ transposed(queries of tile r)
template <int R, int Share, int Length, typename AnyRun, typename Query, typename AnyStore>
MK_INLINE void multiply_keys(thread Tile* products, const threadgroup Query* queries, AnyStore keys,
                             Place at, Cell cell) {
  MK_UNROLL
  for (int r = 0; r < R; ++r) products[r] = tile_of(0.0f, 0.0f);
  MK_NO_UNROLL
  for (int done = 0; done < Share; done += 4 * Length) {
    const int first = done + cell.column / 2 * Length;
    AnyRun run = {};
    read_run(run, keys, at, first);
    MK_UNROLL
    for (int i = 0; i < Length; i += 2) {
      const Tile key = tile_of(channel_of(run, first, i), channel_of(run, first, i + 1));
      MK_UNROLL
      for (int r = 0; r < R; ++r) {
        const auto pair =
            queries + 8 * R * done + query_index<R, Length>(8 * r, i) + 8 * cell.row + cell.column;
        const Tile query = tile_of(static_cast<float>(pair[0]), static_cast<float>(pair[1]));
        products[r] = multiply_add(key, query, products[r]);
      }
    }
  }
}

// Stores the products transposed, so that each row of weights belongs to one query.
template <int R, int Pitch>
MK_INLINE void share_products(threadgroup float* weights, const thread Tile* products, Cell cell) {
  MK_UNROLL
  for (int i = 0; i < 2 * R; ++i)
    weights[(i / 2 * 8 + cell.column + i % 2) * Pitch + cell.row] = element(products[i / 2], i % 2);
}

// sums += weights @ eight values, in the channels from `start` on. Tile n of the rows of tile r is
// sums[n * R + r]. If `guarded`, values that are not finite are left out, and the result says
// whether this lane met any.
template <int R, int Share, int Length, int Pitch, typename AnyRun, typename AnyStore>
MK_INLINE bool add_values(thread Tile* sums, const threadgroup float* weights, AnyStore values,
                          Place at, int start, Cell cell, bool guarded) {
  bool left_out = false;
  MK_UNROLL
  for (int done = 0; done < Share; done += 4 * Length) {
    const int first = start + done + cell.column / 2 * Length;
    AnyRun run = {};
    read_run(run, values, at, first);
    if (guarded) left_out |= clear_non_finite(run);
    MK_UNROLL
    for (int i = 0; i < Length; i += 2) {
      const Tile value = tile_of(channel_of(run, first, i), channel_of(run, first, i + 1));
      MK_UNROLL
      for (int r = 0; r < R; ++r) {
        const auto pair = weights + (8 * r + cell.row) * Pitch + cell.column;
        const int n = (done / 8 + i / 2) * R + r;
        sums[n] = multiply_add(tile_of(pair[0], pair[1]), value, sums[n]);
      }
    }
  }
  return left_out;
}

// Adds what is not finite in one value to the sums of the rows that see it: bit r of `rows`
// stands for this lane's row of tile r. No weight would make it finite.
template <int R, int Share, int Length, typename AnyRun, typename AnyStore>
MK_INLINE void add_non_finite(thread Tile* sums, AnyStore values, Place at, int start, Cell cell,
                              uint rows) {
  MK_UNROLL
  for (int done = 0; done < Share; done += 4 * Length) {
    const int first = start + done + cell.column / 2 * Length;
    AnyRun run = {};
    read_run(run, values, at, first);
    MK_UNROLL
    for (int i = 0; i < Length; i += 2) {
      const float low = non_finite_part(channel_of(run, first, i));
      const float high = non_finite_part(channel_of(run, first, i + 1));
      MK_UNROLL
      for (int r = 0; r < R; ++r) {
        const bool sees = has_bit(rows, r);
        const int n = (done / 8 + i / 2) * R + r;
        sums[n] = plus(sums[n], tile_of(sees ? low : 0.0f, sees ? high : 0.0f));
      }
    }
  }
}

// Multiplies each row of the sums by its factor.
template <int R, int Count>
MK_INLINE void scale_rows(thread Tile* sums, const threadgroup float* factors, Cell cell) {
  MK_UNROLL
  for (int n = 0; n < Count; ++n) sums[n] = scaled(sums[n], factors[n % R * 8 + cell.row]);
}

}  // namespace mk
