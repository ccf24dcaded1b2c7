// The backward pass's two sweeps. One keeps the state S at the start of every segment, from U. The
// Reverse one keeps its gradient H at the end of every segment, from G, the gradient of S C:
//
//   dU = D(s,8) B H^T + M^T G      H <- H D(0,8) + (D(0,t) G)^T C
//
// Grid: x lane, y simdgroup, z head. A simdgroup owns 8 channels, transposed in registers.
#include "chunked.h"

// ---- Kernel body. MLX writes the signature. ----
const uint heads = signal_shape[2], index = thread_position_in_grid.z;
const size_t P = signal_shape[3], first_row = thread_position_in_grid.y * 8;
const mk::Place place = mk::place_of(signal_shape[1], offsets, flags, heads, index);
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const mk::Projection keys = mk::projection_of(place, B_shape[2], place.h, heads, N);
const mk::Projection values = mk::values_of(place, P);
const size_t state_at = (index * P + first_row) * N;

mk::Tile S[N / 8];
const uint stored = Reverse || mk::has(place, mk::kHasState) ? mk::kAllRows : 0;
MK_UNROLL
for (int n = 0; n < N; n += 8) S[n / 8] = mk::load_columns(state + state_at + n, N, stored, cell);

const int chunks = (place.tokens + 7) / 8;
for (int count = 0; count < chunks; ++count) {
  const int first = 8 * (Reverse ? chunks - 1 - count : count);
  if (mk::enters_segment<mk::kSegment, Reverse>(place, first, 8)) {
    device float* to = kept + (mk::span_index<mk::kSegment>(place, first) * P + first_row) * N;
    MK_UNROLL
    for (int n = 0; n < N; n += 8) mk::store_columns(S[n / 8], to + n, N, cell);
  }
  const auto record = records + mk::span_index<8>(place, first) * mk::Record::kSize;
  const uint live = mk::live_bits<8>(place, mask, first);
  const mk::Tile given = mk::load_chunk<false>(signal, values, first, first_row, live, cell);
  const float before = record[mk::Record::kBefore + cell.row];
  const float after = record[mk::Record::kAfter + cell.row], whole = record[mk::Record::kWhole];

  if (Reverse) {
    mk::Tile read = mk::tile_of(0.0f, 0.0f);
    MK_UNROLL
    for (int n = 0; n < N; n += 8) {
      read = mk::multiply_add(mk::load_chunk<false>(B, keys, first, n, live, cell), S[n / 8], read);
    }
    const mk::Tile attend = mk::load_columns(record + mk::Record::kAttend, 8, mk::kAllRows, cell);
    mk::store_rows(mk::multiply_add(attend, given, mk::scaled(read, after)),
                   du + values.start + first * values.step + first_row, values.step, cell,
                   place.tokens - first);
  }

  const mk::Tile written = mk::scaled(given, Reverse ? before : after);
  MK_UNROLL
  for (int n = 0; n < N; n += 8) {
    const mk::Tile writing = Reverse ? mk::load_chunk<true>(C, keys, first, n, live, cell)
                                     : mk::load_chunk<true>(B, keys, first, n, live, cell);
    S[n / 8] = mk::multiply_add(writing, written, mk::scaled(S[n / 8], whole));
  }
}

MK_UNROLL
for (int n = 0; n < N; n += 8) mk::store_columns(S[n / 8], last + state_at + n, N, cell);
