// The matrix products of step 3 of backward.h. With S the state before a chunk, and H the gradient
// of the state after it, this writes for every token and key channel
//
//   projections = dy^T S, du^T S and e^T H         overlaps = the sum over value rows of S * H
//
// Grid: x lane, y tile of 8 channels, z segment and head. For each tile of 8 value rows in turn, a
// simdgroup replays S through the segment's chunks, and then takes H back through them.
#include "backward_tiles.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Width = PerKey ? Dk : 1;
constexpr int Chunks = mk::kSegment / 8;
typedef mk::Record<8, Width, true> Record;
const mk::Span span = mk::locate_span<mk::kSegment>(k_shape, v_shape, offsets, flags, sequences,
                                                    thread_position_in_grid.z);
const mk::Head head = span.head;
if (span.first >= head.tokens) return;
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const int d = thread_position_in_grid.y * 8;
const int whole_at = Record::kWhole + (PerKey ? d + cell.column : 0);

mk::Tile outputs[Chunks], recalls[Chunks], writes[Chunks], overlap[Chunks];
uint live[Chunks];
MK_UNROLL
for (int c = 0; c < Chunks; ++c) {
  outputs[c] = recalls[c] = writes[c] = overlap[c] = mk::tile_of(0.0f, 0.0f);
  live[c] = mk::live_bits<8>(head, mask, span.first + 8 * c);
}

for (int row = 0; row < head.rows; row += 8) {
  const size_t tile_at = mk::kept_at<Dk>(head, span.first) + size_t(row) * Dk + d;
  mk::Tile S[Chunks];
  S[0] = mk::load_rows(states + tile_at, Dk, mk::kAllRows, cell);
  MK_UNROLL
  for (int c = 0; c + 1 < Chunks; ++c) {
    const int first = span.first + 8 * c;
    S[c + 1] = S[c];
    if (live[c] == 0) continue;
    const auto record = records + mk::span_index<8>(head, first) * Record::kSize;
    const size_t at = head.value + first * head.value_step + row;
    const mk::Tile keys =
        mk::load_decayed<Width, false>(head, k, record + Record::kAfter, first, d, live[c], cell);
    S[c + 1] = mk::multiply_add(mk::load_columns(errors + at, head.value_step, live[c], cell),
                                mk::scaled(keys, record[Record::kWeights + 3 * cell.row]),
                                mk::scaled(S[c], record[whole_at], record[whole_at + PerKey]));
  }

  mk::Tile H = mk::load_rows(d_states + tile_at, Dk, mk::kAllRows, cell);
  MK_UNROLL
  for (int c = Chunks - 1; c >= 0; --c) {
    if (live[c] == 0) continue;
    const int first = span.first + 8 * c;
    const size_t at = head.value + first * head.value_step + row, step = head.value_step;
    outputs[c] = mk::multiply_add(mk::load_rows(dy + at, step, live[c], cell), S[c], outputs[c]);
    recalls[c] = mk::multiply_add(mk::load_rows(du + at, step, live[c], cell), S[c], recalls[c]);
    writes[c] = mk::multiply_add(mk::load_rows(errors + at, step, live[c], cell), H, writes[c]);
    overlap[c] = mk::plus(overlap[c], mk::times(S[c], H));
    if (c == 0) continue;

    const auto record = records + mk::span_index<8>(head, first) * Record::kSize;
    const auto before = record + Record::kBefore;
    const mk::Tile keys = mk::load_decayed<Width, false>(head, k, before, first, d, live[c], cell);
    const mk::Tile queries =
        mk::load_decayed<Width, false>(head, q, before, first, d, live[c], cell);
    H = mk::scaled(H, record[whole_at], record[whole_at + PerKey]);
    H = mk::multiply_add(mk::load_columns(dy + at, step, live[c], cell), mk::scaled(queries, scale),
                         H);
    H = mk::multiply_add(mk::load_columns(du + at, step, live[c], cell),
                         mk::scaled(keys, -record[Record::kWeights + 3 * cell.row]), H);
  }
}

MK_UNROLL
for (int c = 0; c < Chunks; ++c) {
  const int first = span.first + 8 * c, remaining = head.tokens - first;
  if (remaining <= 0) continue;
  device float* to = projections + mk::by_head(head, first, 3 * Dk) + d;
  const size_t step = head.gate_step * 3 * Dk;
  mk::store_rows(outputs[c], to, step, cell, remaining);
  mk::store_rows(recalls[c], to + Dk, step, cell, remaining);
  mk::store_rows(writes[c], to + 2 * Dk, step, cell, remaining);
  const mk::Tile column_sums = mk::multiply(mk::tile_of(1.0f, 1.0f), overlap[c]);
  mk::store_rows(column_sums, overlaps + mk::span_index<8>(head, first) * Dk + d, 0, cell, 1);
}
