// Writes the records of chunked.h.
//
// Grid: x lane, y record. A lane works out the time step of the token in its row of a tile.
#include "chunked.h"

// ---- Kernel body. MLX writes the signature. ----
const uint heads = dt_shape[2], N = B_shape[3], index = thread_position_in_grid.y;
const mk::Slot slot = mk::slot_of<8>(dt_shape[1], offsets, flags, sequences, heads, index);
const mk::Place place = slot.place;
if (slot.first >= place.tokens) return;
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const mk::Projection where = mk::projection_of(place, B_shape[2], place.h, heads, N);
const uint live = mk::live_bits<8>(place, mask, slot.first);

const bool own = mk::has_bit(live, cell.row);
const float raw = mk::read_if(own, dt, (place.token + slot.first + cell.row) * heads + place.h) +
                  mk::read_if(mk::has(place, mk::kHasBias), dt_bias, place.h);
const float step = own ? mk::time_step(place, raw, dt_min, dt_max) : 0.0f;
const float gate = own ? metal::precise::exp(step * static_cast<float>(A[place.h])) : 1.0f;

float before = 1.0f, after = 1.0f, left = 1.0f, right = 1.0f;
MK_UNROLL
for (int r = 0; r < 8; ++r) {
  const float factor = simd_shuffle(gate, mk::lane_of(r, 0));
  before *= r <= cell.row ? factor : 1.0f;
  after *= r > cell.row ? factor : 1.0f;
  left *= r <= cell.row && r > cell.column ? factor : 1.0f;
  right *= r <= cell.row && r > cell.column + 1 ? factor : 1.0f;
}

mk::Tile scores = mk::tile_of(0.0f, 0.0f);
for (uint n = 0; n < N; n += 8) {
  scores = mk::multiply_add(mk::load_chunk<false>(C, where, slot.first, n, live, cell),
                            mk::load_chunk<true>(B, where, slot.first, n, live, cell), scores);
}

device float* record = records + size_t(index) * mk::Record::kSize;
const mk::Tile between = mk::lower(mk::tile_of(left, right), cell);
mk::store_rows(mk::lower(mk::times(scores, between), cell), record + mk::Record::kAttend, 8, cell);
mk::store_rows(between, record + mk::Record::kBetween, 8, cell);
if (cell.column == 0) {
  record[mk::Record::kBefore + cell.row] = before;
  record[mk::Record::kAfter + cell.row] = after;
  record[mk::Record::kStep + cell.row] = step;
}
