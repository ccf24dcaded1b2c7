// Steps 1 and 2 of backward.h, in chunks of 8 tokens. `values` is V, or dY in Reverse; `signal` is
// E, or dU. With the records of chunked.h, whose kErrors is called X' here:
//
//   E  = X' (V - D(0,t) K S^T)           S <- S D(0,C) + (beta E)^T D(s,C) K
//   dU = X^T (D(s,C) K H^T + P^T dY)     H <- H D(0,C) + dY^T D(0,t) Q - (beta dU)^T D(0,t) K
//
// Grid: x lane, y simdgroup, z head. A simdgroup owns 8 value rows, transposed in registers.
#include "backward_tiles.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Width = PerKey ? Dk : 1;
typedef mk::Record<8, Width, true> Record;
const mk::Head head = mk::locate(k_shape, v_shape, offsets, flags, thread_position_in_grid.z);
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const size_t first_row = thread_position_in_grid.y * 8;
const uint stored = Reverse || (head.flags & mk::kHasState) != 0 ? mk::kAllRows : 0;

mk::Tile S[Dk / 8];
MK_UNROLL
for (int d = 0; d < Dk; d += 8) {
  S[d / 8] = mk::load_columns(state + head.state + first_row * Dk + d, Dk, stored, cell);
}

const int chunks = (head.tokens + 7) / 8;
for (int count = 0; count < chunks; ++count) {
  const int first = 8 * (Reverse ? chunks - 1 - count : count);
  if (mk::enters_segment<mk::kSegment, Reverse>(head, first, 8)) {
    device float* to = kept + mk::kept_at<Dk>(head, first) + first_row * Dk;
    MK_UNROLL
    for (int d = 0; d < Dk; d += 8) mk::store_columns(S[d / 8], to + d, Dk, cell);
  }
  const auto record = records + mk::span_index<8>(head, first) * Record::kSize;
  const auto reading = record + (Reverse ? Record::kAfter : Record::kBefore);
  const auto writing = record + (Reverse ? Record::kBefore : Record::kAfter);
  const uint live = mk::live_bits<8>(head, mask, first);
  const size_t value_at = head.value + first * head.value_step + first_row;
  const mk::Tile given = mk::load_rows(values + value_at, head.value_step, live, cell);

  mk::Tile result = mk::tile_of(0.0f, 0.0f);
  MK_UNROLL
  for (int d = 0; d < Dk; d += 8) {
    const mk::Tile keys = mk::load_decayed<Width, false>(head, k, reading, first, d, live, cell);
    result = mk::multiply_add(keys, S[d / 8], result);
  }
  if (Reverse) {
    const mk::Tile attend = mk::load_columns(record + Record::kAttend, 8, mk::kAllRows, cell);
    result = mk::multiply(mk::load_columns(record + Record::kInverse, 8, mk::kAllRows, cell),
                          mk::multiply_add(attend, given, result));
  } else {
    result = mk::multiply(mk::load_rows(record + Record::kErrors, 8, mk::kAllRows, cell),
                          mk::plus(given, mk::scaled(result, -1.0f)));
  }
  const bool shown = mk::has_bit(live, cell.row);
  result =
      mk::tile_of(shown ? mk::element(result, 0) : 0.0f, shown ? mk::element(result, 1) : 0.0f);
  mk::store_rows(result, signal + value_at, head.value_step, cell, head.tokens - first);

  const float rate = record[Record::kWeights + 3 * cell.row];
  const mk::Tile updates = mk::scaled(result, Reverse ? -rate : rate);
  MK_UNROLL
  for (int d = 0; d < Dk; d += 8) {
    const mk::Tile keys = mk::load_decayed<Width, true>(head, k, writing, first, d, live, cell);
    const float whole = record[Record::kWhole + (PerKey ? d + cell.row : 0)];
    S[d / 8] = mk::multiply_add(keys, updates, mk::scaled(S[d / 8], whole));
    if (!Reverse) continue;
    const mk::Tile queries = mk::load_decayed<Width, true>(head, q, writing, first, d, live, cell);
    S[d / 8] = mk::multiply_add(queries, mk::scaled(given, scale), S[d / 8]);
  }
}

MK_UNROLL
for (int d = 0; d < Dk; d += 8) {
  mk::store_columns(S[d / 8], last + head.state + first_row * Dk + d, Dk, cell);
}
