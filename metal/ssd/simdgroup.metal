// The scan over chunks, on simdgroup_matrix. See chunked.h for the algebra.
//
// Grid: x lane, y simdgroup, z head. A simdgroup owns 8 of a head's channels, and keeps their state
// transposed in registers. Simdgroups never communicate.
#include "../causal_tiles.h"
#include "chunked.h"

// ---- Kernel body. MLX writes the signature. ----
const uint heads = x_shape[2], P = x_shape[3], index = thread_position_in_grid.z, h = index % heads;
const size_t state_size = size_t(P) * N;
const int first_row = thread_position_in_grid.y * 8;
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const uint channel = h * P + first_row + cell.column;
const mk::Tile skip =
    mk::tile_of(mk::skip_of(flags, D, h, channel), mk::skip_of(flags, D, h, channel + 1));

auto S = mk::load_state<N>((flags & mk::kHasState) != 0, state + index * state_size + first_row * N,
                           B_shape[3], cell);

for (int piece = 0; piece < pieces; ++piece) {
  const mk::Place place =
      mk::place_at(x_shape[1], offsets, flags, heads, index / heads * pieces + piece, h);
  const mk::Track keys = mk::projection_of(place, B_shape[2], h, heads, N);
  const mk::Track values = mk::by_head(place, P);
  for (int first = 0; first < place.tokens; first += 8) {
    const mk::Chunk chunk = mk::chunk_at<8>(place, mask, first);
    const size_t value_at = mk::offset_of(values, first) + first_row;
    mk::Tile outputs = mk::zero_tile();

    if (chunk.live != 0) {
      const mk::Reader reader = mk::reader_of(cell, chunk);
      const size_t key_at = mk::offset_of(keys, first);
      const auto record = records + mk::span_index<8>(place, first) * mk::Record::kSize;
      const mk::Tile attend =
          mk::load_tile<false>(record + mk::Record::kAttend, 8, mk::reader_of(cell));
      const float before = record[mk::Record::kBefore + cell.row];
      const float after = record[mk::Record::kAfter + cell.row];
      const float step = record[mk::Record::kStep + cell.row];
      const mk::Tile given = mk::load_tile<false>(x + value_at, values.step, reader);

      const mk::Tile read = mk::read_state(S, C + key_at, keys.step, reader);
      const mk::Tile others = mk::plus(mk::scaled(read, before), mk::times(given, skip));
      const mk::Tile drive = mk::scaled(given, step);
      const mk::Tile sums = mk::has_non_finite(drive)
                                ? mk::causal_multiply_add(attend, drive, others, cell)
                                : mk::multiply_add(attend, drive, others);
      const mk::Run<2> finished =
          mk::gated(place, mk::Run<2>{{mk::element(sums, 0), mk::element(sums, 1)}}, z,
                    value_at + (reader.row * values.step + cell.column));
      outputs = mk::tile_of(finished.at[0], finished.at[1]);

      mk::scale_state(S, record[mk::Record::kWhole]);
      mk::add_to_state(S, mk::scaled(given, step * after), B + key_at, keys.step, reader);
    }
    mk::store_tokens(outputs, y + value_at, values.step, chunk, cell);
  }

  device float* to = mk::state_after(place, pieces, new_state, stopped, state_size);
  mk::store_state(S, to + first_row * N, cell);
}
