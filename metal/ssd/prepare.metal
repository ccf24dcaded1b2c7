// Writes the records of chunked.h.
//
// Grid: x lane, y head, z chunk. A lane works out the time step of the token in its row of a tile.
#include "chunked.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Tiles = mk::widest_run(N / 8, 8);
const uint heads = dt_shape[2];
const mk::Slot slot = mk::slot_at<8>(dt_shape[1], offsets, flags, sequences, heads,
                                     thread_position_in_grid.z, thread_position_in_grid.y);
const mk::Place place = slot.place;
if (slot.first >= place.tokens) return;
const mk::Chunk chunk = mk::chunk_at<8>(place, mask, slot.first);
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const mk::Reader reader = mk::reader_of(cell, chunk);
const mk::Track keys = mk::projection_of(place, B_shape[2], place.h, heads, N);

const bool own = mk::has_bit(chunk.live, cell.row);
const auto raw_steps = dt + mk::offset_of(mk::by_head(place, 1), slot.first);
const float raw = mk::read_live(raw_steps, heads, chunk, cell.row) +
                  mk::read_if(mk::has(place, mk::kHasBias), dt_bias, place.h);
const float rate = static_cast<float>(A[place.h]);
const float step = own ? mk::time_step(place, raw, dt_min, dt_max) : 0.0f;
const float gate = own ? metal::precise::exp(step * rate) : 1.0f;

float before = 1.0f, after = 1.0f, left = 1.0f, right = 1.0f;
MK_UNROLL
for (int r = 0; r < 8; ++r) {
  const float factor = simd_shuffle(gate, mk::lane_of(r, 0));
  before *= r <= cell.row ? factor : 1.0f;
  after *= r > cell.row ? factor : 1.0f;
  left *= r <= cell.row && r > cell.column ? factor : 1.0f;
  right *= r <= cell.row && r > cell.column + 1 ? factor : 1.0f;
}

mk::Tile scores = mk::zero_tile();
MK_NO_UNROLL
for (int n = 0; n < N; n += 8 * Tiles) {
  const size_t at = mk::offset_of(keys, slot.first) + n;
  scores = mk::multiply_add(mk::load_block<Tiles, false>(C + at, keys.step, reader),
                            mk::load_block<Tiles, true>(B + at, keys.step, reader), scores);
}

device float* record = records + mk::span_index<8>(place, slot.first) * mk::Record::kSize;
const mk::Tile between = mk::lower(mk::tile_of(left, right), cell);
mk::store_rows(mk::lower(mk::times(scores, between), cell), record + mk::Record::kAttend, 8, cell);
mk::store_rows(between, record + mk::Record::kBetween, 8, cell);
if (cell.column == 0) {
  record[mk::Record::kBefore + cell.row] = before;
  record[mk::Record::kAfter + cell.row] = after;
  record[mk::Record::kStep + cell.row] = step;
}
