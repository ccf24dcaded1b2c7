// Each head's share of dB and dC, and the gradient of its log decays. With W = D(s,t) G U^T:
//
//   dC = D(0,t) G S + W B      dB = D(s,8) U H + W^T C
//
// A log decay's gradient sums the terms whose decay spans its token, so nothing cancels.
//
// Grid: x lane, y eight of the N states, z segment and head. Every 8x8 tile of S and H evolves
// alone, so a simdgroup replays its segment for one tile after another, and sums over them.
#include "chunked.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Chunks = mk::kSegment / 8;
const uint heads = u_shape[2], index = thread_position_in_grid.z;
const int P = u_shape[3], N = B_shape[3], n = thread_position_in_grid.y * 8;
const mk::Slot slot =
    mk::slot_of<mk::kSegment>(u_shape[1], offsets, flags, sequences, heads, index);
const mk::Place place = slot.place;
if (slot.first >= place.tokens) return;
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const mk::Reader all_rows = mk::reader_of(cell);
const mk::Track keys = mk::projection_of(place, B_shape[2], place.h, heads, N);
const mk::Track values = mk::by_head(place, P);
mk::Walk walk = mk::walk_from(place, mask, slot.first);

mk::Tile from_state[Chunks], into_state[Chunks], pairs[Chunks];  // G S, U H and G U^T
float overlaps[Chunks] = {};
MK_UNROLL
for (int c = 0; c < Chunks; ++c) from_state[c] = into_state[c] = pairs[c] = mk::zero_tile();

for (int p = 0; p < P; p += 8) {
  const size_t kept = (size_t(index) * P + p) * N + n;
  mk::Tile S = mk::load_tile<false>(states + kept, N, all_rows), entering[Chunks];
  MK_UNROLL
  for (int c = 0; c < Chunks; ++c) {
    entering[c] = S;
    if (c >= walk.chunks) continue;
    const int first = mk::walk_on(walk);
    const mk::Reader reader = mk::reader_of(cell, walk, first);
    const size_t at = mk::offset_of(values, first) + p, key_at = mk::offset_of(keys, first) + n;
    const auto record = records + mk::span_index<8>(place, first) * mk::Record::kSize;
    const mk::Tile after = mk::load_tile<false>(record + mk::Record::kAfter, 0, all_rows);
    const mk::Tile G = mk::load_live_tile<false>(g + at, values.step, reader);
    const mk::Tile U = mk::load_live_tile<true>(u + at, values.step, reader);
    from_state[c] = mk::multiply_add(G, S, from_state[c]);
    pairs[c] = mk::multiply_add(G, U, pairs[c]);
    S = mk::multiply_add(mk::times(U, after),
                         mk::load_live_tile<false>(B + key_at, keys.step, reader),
                         mk::scaled(S, record[mk::Record::kWhole]));
  }
  mk::Tile H = mk::load_tile<false>(d_states + kept, N, all_rows);
  MK_UNROLL
  for (int c = Chunks - 1; c >= 0; --c) {
    if (c >= walk.chunks) continue;
    const int first = mk::walk_back(walk);
    const mk::Reader reader = mk::reader_of(cell, walk, first);
    const size_t at = mk::offset_of(values, first) + p, key_at = mk::offset_of(keys, first) + n;
    const auto record = records + mk::span_index<8>(place, first) * mk::Record::kSize;
    const mk::Tile before = mk::load_tile<false>(record + mk::Record::kBefore, 0, all_rows);
    const mk::Tile G = mk::load_live_tile<true>(g + at, values.step, reader);
    const mk::Tile U = mk::load_live_tile<false>(u + at, values.step, reader);
    into_state[c] = mk::multiply_add(U, H, into_state[c]);
    H = mk::scaled(H, record[mk::Record::kWhole]);
    const mk::Tile overlap = mk::times(H, entering[c]);
    overlaps[c] += mk::element(overlap, 0) + mk::element(overlap, 1);
    H = mk::multiply_add(mk::times(G, before),
                         mk::load_live_tile<false>(C + key_at, keys.step, reader), H);
  }
}

// As left factors, these sum the rows before row r, and those from r on.
const mk::Tile earlier =
    mk::tile_of(cell.column < cell.row ? 1.0f : 0.0f, cell.column + 1 < cell.row ? 1.0f : 0.0f);
const mk::Tile later = mk::plus(mk::tile_of(1.0f, 1.0f), mk::scaled(earlier, -1.0f));
MK_UNROLL
for (int c = 0; c < Chunks; ++c) {
  const int first = slot.first + 8 * c, rows = place.tokens - first;
  if (rows <= 0) continue;
  const auto record = records + mk::span_index<8>(place, first) * mk::Record::kSize;
  const mk::Reader reader = mk::reader_of(cell, walk, first);
  const size_t key_at = mk::offset_of(keys, first) + n;
  const mk::Tile writing = mk::load_live_tile<false>(B + key_at, keys.step, reader);
  const mk::Tile reading = mk::load_live_tile<false>(C + key_at, keys.step, reader);
  const mk::Tile W =
      mk::times(pairs[c], mk::load_tile<false>(record + mk::Record::kBetween, 8, all_rows));
  const mk::Tile from = mk::scaled(from_state[c], record[mk::Record::kBefore + cell.row]);
  const mk::Tile into = mk::scaled(into_state[c], record[mk::Record::kAfter + cell.row]);
  const size_t head_at = (place.token + first) * heads + place.h, at = head_at * N + n;
  mk::store_rows(mk::multiply_add(W, writing, from), dC + at, heads * N, cell, rows);
  mk::store_rows(mk::multiply_add(mk::transposed(W, cell), reading, into), dB + at, heads * N, cell,
                 rows);

  const mk::Tile scores = mk::multiply(reading, mk::transposed(writing, cell));
  mk::Tile terms = mk::times(mk::multiply(later, mk::times(W, scores)), earlier);
  terms = mk::multiply_add(later, mk::times(from, reading), terms);
  terms = mk::multiply_add(earlier, mk::times(into, writing), terms);
  const float total =
      mk::row_sum(mk::element(terms, 0) + mk::element(terms, 1)) + simd_sum(overlaps[c]);
  if (cell.column == 0 && cell.row < rows) {
    d_logs[(head_at + cell.row * heads) * (N / 8) + n / 8] = total;
  }
}
