// The scan over chunks, on simdgroup_matrix. See chunked.h for the algebra.
//
// Grid: x lane, y simdgroup, z head. A simdgroup owns 8 * Columns of a head's channels, and keeps
// their state transposed in registers, as [N / 8][Columns] tiles. Simdgroups never communicate.
#include "chunked.h"

// ---- Kernel body. MLX writes the signature. ----
const uint heads = x_shape[2], index = thread_position_in_grid.z;
const size_t P = x_shape[3], first_row = thread_position_in_grid.y * (8 * Columns);
const mk::Place place = mk::place_of(x_shape[1], offsets, flags, heads, index);
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const mk::Projection keys = mk::projection_of(place, B_shape[2], place.h, heads, N);
const mk::Projection values = mk::values_of(place, P);
const size_t state_at = (index * P + first_row) * N;

mk::Tile S[N / 8][Columns], skip[Columns];
const uint stored = mk::has(place, mk::kHasState) ? mk::kAllRows : 0;
MK_UNROLL
for (int c = 0; c < Columns; ++c) {
  const size_t channel = place.h * P + first_row + 8 * c + cell.column;
  skip[c] = mk::tile_of(mk::skip_of(place, D, place.h, channel),
                        mk::skip_of(place, D, place.h, channel + 1));
  MK_UNROLL
  for (int n = 0; n < N; n += 8) {
    S[n / 8][c] = mk::load_columns(state + state_at + 8 * c * N + n, N, stored, cell);
  }
}

for (int first = 0; first < place.tokens; first += 8) {
  const auto record = records + mk::span_index<8>(place, first) * mk::Record::kSize;
  const uint live = mk::live_bits<8>(place, mask, first);

  mk::Tile read[Columns], written[Columns];
  MK_UNROLL
  for (int c = 0; c < Columns; ++c) read[c] = mk::tile_of(0.0f, 0.0f);
  MK_UNROLL
  for (int n = 0; n < N; n += 8) {
    const mk::Tile reading = mk::load_chunk<false>(C, keys, first, n, live, cell);
    MK_UNROLL
    for (int c = 0; c < Columns; ++c) read[c] = mk::multiply_add(reading, S[n / 8][c], read[c]);
  }

  const mk::Tile attend = mk::load_rows(record + mk::Record::kAttend, 8, mk::kAllRows, cell);
  const float before = record[mk::Record::kBefore + cell.row];
  const float after = record[mk::Record::kAfter + cell.row];
  const float step = record[mk::Record::kStep + cell.row];
  MK_UNROLL
  for (int c = 0; c < Columns; ++c) {
    const size_t row = first_row + 8 * c;
    const mk::Tile given = mk::load_chunk<false>(x, values, first, row, live, cell);
    const mk::Tile others = mk::plus(mk::scaled(read[c], before), mk::times(given, skip[c]));
    const mk::Tile outputs = mk::multiply_add(attend, mk::scaled(given, step), others);
    written[c] = mk::scaled(given, step * after);
    MK_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (first + cell.row >= place.tokens) continue;
      const size_t at = values.start + (first + cell.row) * values.step + row + cell.column + i;
      const bool shown = mk::has_bit(live, cell.row);
      y[at] = static_cast<Element>(shown ? mk::gated(place, mk::element(outputs, i), z, at) : 0.0f);
    }
  }

  const float whole = record[mk::Record::kWhole];
  MK_UNROLL
  for (int n = 0; n < N; n += 8) {
    const mk::Tile writing = mk::load_chunk<true>(B, keys, first, n, live, cell);
    MK_UNROLL
    for (int c = 0; c < Columns; ++c) {
      S[n / 8][c] = mk::multiply_add(writing, written[c], mk::scaled(S[n / 8][c], whole));
    }
  }
}

MK_UNROLL
for (int n = 0; n < N; n += 8) {
  MK_UNROLL
  for (int c = 0; c < Columns; ++c) {
    mk::store_columns(S[n / 8][c], new_state + state_at + 8 * c * N + n, N, cell);
  }
}
