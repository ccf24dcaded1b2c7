// The scan over chunks of 8 tokens, on simdgroup_matrix. See chunked.h for the algebra.
//
// Grid: x lane, y simdgroup, z head. A simdgroup owns 8 * Columns value rows, and keeps their
// state transposed in registers, as [Dk / 8][Columns] tiles. Simdgroups never communicate.
#include "../tiles.h"
#include "chunked.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Width = PerKey ? Dk : 1;
typedef mk::Record<8, Width> Record;
const mk::Head head = mk::locate(k_shape, v_shape, offsets, flags, thread_position_in_grid.z);
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const size_t first_row = thread_position_in_grid.y * (8 * Columns);
const size_t state_at = head.state + first_row * Dk;

mk::Tile S[Dk / 8][Columns];
const uint stored = (head.flags & mk::kHasState) != 0 ? mk::kAllRows : 0;
MK_UNROLL
for (int d = 0; d < Dk; d += 8) {
  MK_UNROLL
  for (int n = 0; n < Columns; ++n) {
    S[d / 8][n] = mk::load_columns(state + state_at + 8 * n * Dk + d, Dk, stored, cell);
  }
}

for (int first = 0; first < head.tokens; first += 8) {
  const auto record = records + mk::span_index<8>(head, first) * Record::kSize;
  const uint live = mk::live_bits<8>(head, mask, first);
  const size_t key_at = head.key + first * head.key_step;
  const size_t value_at = head.value + first * head.value_step + first_row;

  mk::Tile recalled[Columns], read[Columns];
  MK_UNROLL
  for (int n = 0; n < Columns; ++n) recalled[n] = read[n] = mk::tile_of(0.0f, 0.0f);
  MK_UNROLL
  for (int d = 0; d < Dk; d += 8) {
    mk::Tile keys = mk::load_rows(k + key_at + d, head.key_step, live, cell);
    mk::Tile queries = mk::load_rows(q + key_at + d, head.key_step, live, cell);
    if (PerKey) {
      const mk::Tile before =
          mk::load_rows(record + Record::kBefore + d, Width, mk::kAllRows, cell);
      keys = mk::times(keys, before);
      queries = mk::times(queries, before);
    }
    MK_UNROLL
    for (int n = 0; n < Columns; ++n) {
      recalled[n] = mk::multiply_add(keys, S[d / 8][n], recalled[n]);
      read[n] = mk::multiply_add(queries, S[d / 8][n], read[n]);
    }
  }

  const mk::Tile inverse = mk::load_rows(record + Record::kInverse, 8, mk::kAllRows, cell);
  const mk::Tile attend = mk::load_rows(record + Record::kAttend, 8, mk::kAllRows, cell);
  const auto weights = record + Record::kWeights + 3 * cell.row;
  const float a = weights[0], b = weights[1], c = weights[2];
  const float shared_after = PerKey ? 1.0f : record[Record::kAfter + cell.row];
  mk::Tile updates[Columns];
  MK_UNROLL
  for (int n = 0; n < Columns; ++n) {
    const mk::Tile values = mk::load_rows(v + value_at + 8 * n, head.value_step, live, cell);
    const mk::Tile errors =
        mk::tile_of(a * mk::element(values, 0) - b * mk::element(recalled[n], 0),
                    a * mk::element(values, 1) - b * mk::element(recalled[n], 1));
    updates[n] = mk::multiply(inverse, errors);
    const mk::Tile outputs = mk::multiply_add(attend, updates[n], mk::scaled(read[n], c));
    updates[n] = mk::scaled(updates[n], shared_after);
    if (first + cell.row < head.tokens) {
      const size_t at = value_at + cell.row * head.value_step + 8 * n + cell.column;
      const bool shown = mk::has_bit(live, cell.row);
      y[at] = static_cast<Element>(shown ? mk::element(outputs, 0) : 0.0f);
      y[at + 1] = static_cast<Element>(shown ? mk::element(outputs, 1) : 0.0f);
    }
  }

  const float shared_whole = PerKey ? 1.0f : record[Record::kWhole];
  MK_UNROLL
  for (int d = 0; d < Dk; d += 8) {
    mk::Tile keys = mk::load_columns(k + key_at + d, head.key_step, live, cell);
    if (PerKey) {
      const mk::Tile after =
          mk::load_columns(record + Record::kAfter + d, Width, mk::kAllRows, cell);
      keys = mk::times(keys, after);
    }
    const float whole = PerKey ? record[Record::kWhole + d + cell.row] : shared_whole;
    MK_UNROLL
    for (int n = 0; n < Columns; ++n) {
      S[d / 8][n] = mk::multiply_add(keys, updates[n], mk::scaled(S[d / 8][n], whole));
    }
  }
}

MK_UNROLL
for (int d = 0; d < Dk; d += 8) {
  MK_UNROLL
  for (int n = 0; n < Columns; ++n) {
    mk::store_columns(S[d / 8][n], new_state + state_at + 8 * n * Dk + d, Dk, cell);
  }
}
