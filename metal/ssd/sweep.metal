// The backward pass's two sweeps. One keeps the state S at the start of every segment, from U. The
// Reverse one keeps its gradient H at the end of every segment, from G, the gradient of S C:
//
//   dU = D(s,8) B H^T + M^T G      H <- H D(0,8) + (D(0,t) G)^T C
//
// Grid: x lane, y simdgroup, z head. A simdgroup owns 8 channels, transposed in registers.
// B and C are zero at masked tokens, so a chunk without a live one needs no special care.
#include "chunked.h"

// ---- Kernel body. MLX writes the signature. ----
const uint heads = signal_shape[2], P = signal_shape[3], index = thread_position_in_grid.z;
const int first_row = thread_position_in_grid.y * 8;
const mk::Place place = mk::place_of(signal_shape[1], offsets, flags, heads, index);
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const mk::Track keys = mk::projection_of(place, B_shape[2], place.h, heads, N);
const mk::Track values = mk::by_head(place, P);
const size_t state_at = (size_t(index) * P + first_row) * N;

auto S =
    mk::load_state<N>(Reverse || mk::has(place, mk::kHasState), state + state_at, B_shape[3], cell);

const int chunks = (place.tokens + 7) / 8;
for (int count = 0; count < chunks; ++count) {
  const int first = 8 * (Reverse ? chunks - 1 - count : count);
  if (mk::enters_segment<mk::kSegment, Reverse>(place, first, 8)) {
    mk::store_state(S, kept + (mk::span_index<mk::kSegment>(place, first) * P + first_row) * N,
                    cell);
  }
  const mk::Chunk chunk = mk::chunk_at<8>(place, mask, first);
  const mk::Reader reader = mk::reader_of(cell, chunk);
  const size_t key_at = mk::offset_of(keys, first),
               value_at = mk::offset_of(values, first) + first_row;
  const auto record = records + mk::span_index<8>(place, first) * mk::Record::kSize;
  const mk::Tile given = mk::load_live_tile<false>(signal + value_at, values.step, reader);
  const float before = record[mk::Record::kBefore + cell.row];
  const float after = record[mk::Record::kAfter + cell.row], whole = record[mk::Record::kWhole];

  if (Reverse) {
    const mk::Tile attend =
        mk::load_tile<true>(record + mk::Record::kAttend, 8, mk::reader_of(cell));
    const mk::Tile read = mk::read_state(S, B + key_at, keys.step, reader);
    mk::store_tokens(mk::multiply_add(attend, given, mk::scaled(read, after)), du + value_at,
                     values.step, chunk, cell);
  }

  mk::scale_state(S, whole);
  if (Reverse) {
    mk::add_to_state(S, mk::scaled(given, before), C + key_at, keys.step, reader);
  } else {
    mk::add_to_state(S, mk::scaled(given, after), B + key_at, keys.step, reader);
  }
}

mk::store_state(S, last + state_at, cell);
