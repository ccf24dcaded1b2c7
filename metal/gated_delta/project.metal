// The matrix products of step 3 of backward.h. With S the state before a chunk, and H the gradient
// of the state after it, this writes for every token and key channel
//
//   projections = dy^T S, du^T S and e^T H         overlaps = the sum over value rows of S * H
//
// Grid: x lane, y tile of 8 channels, z segment and head. For each tile of 8 value rows in turn, a
// simdgroup replays S through the segment's chunks, and then takes H back through them.
#include "backward.h"
#include "chunked_tiles.h"

namespace mk {

// Channels [d, d + 8) of a chunk of q or k, under its decays. It reads the record's `scalars` or,
// for per-key decay, its `decayed` copy. Tokens that are not live are zero, or finite in that copy.
template <int Width, typename Pointer, typename Decays>
MK_INLINE Tile load_decayed(Pointer x, int step, Decays scalars, Decays decayed, int d,
                            Reader reader) {
  if (Width > 1) return load_tile<false>(decayed + d, Width, reader_of(reader.cell));
  return scaled(load_live_tile<false>(x + d, step, reader), scalars[reader.cell.row]);
}

// D(0,8) in the columns of a tile of channels [d, d + 8).
template <int Width, typename Decays>
MK_INLINE Tile load_whole_decay(Decays whole, int d, Cell cell) {
  return Width == 1 ? tile_of(whole[0], whole[0]) : load_tile<false>(whole + d, 0, reader_of(cell));
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
constexpr int Width = PerKey ? Dk : 1;
constexpr int Chunks = mk::kSegment / 8;
typedef mk::Record<8, Width, true> Record;
const uint index = thread_position_in_grid.z, Hv = v_shape[2];
const mk::Span span = mk::locate_span<mk::kSegment>(k_shape, v_shape, offsets, flags, sequences,
                                                    index / Hv, index % Hv);
const mk::Head head = span.head;
if (span.first >= head.tokens) return;
mk::Walk walk = mk::walk_from(head, mask, span.first);
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const int d = thread_position_in_grid.y * 8, step = head.value.step;

mk::Tile outputs[Chunks], recalls[Chunks], writes[Chunks], overlap[Chunks];
MK_UNROLL
for (int c = 0; c < Chunks; ++c) outputs[c] = recalls[c] = writes[c] = overlap[c] = mk::zero_tile();

for (int row = 0; row < head.rows; row += 8) {
  const size_t tile_at = mk::kept_at<Dk>(head, span.first) + (row * Dk + d);
  mk::Tile S[Chunks + 1];
  S[0] = mk::load_tile<false>(states + tile_at, Dk, mk::reader_of(cell));
  MK_UNROLL
  for (int c = 0; c < Chunks; ++c) {
    S[c + 1] = S[c];
    if (c >= walk.chunks) continue;
    const int first = mk::walk_on(walk);
    const mk::Reader reader = mk::reader_of(cell, walk, first);
    if (c == Chunks - 1 || reader.live == 0) continue;
    const auto record = records + mk::span_index<8>(head, first) * Record::kSize;
    const auto after = record + Record::kAfter;
    const size_t at = mk::offset_of(head.value, first) + row;
    const mk::Tile keys = mk::load_decayed<Width>(k + mk::offset_of(head.key, first), head.key.step,
                                                  after, after, d, reader);
    S[c + 1] = mk::multiply_add(
        mk::load_live_tile<true>(errors + at, step, reader),
        mk::scaled(keys, record[Record::kWeights + 3 * cell.row]),
        mk::times(S[c], mk::load_whole_decay<Width>(record + Record::kWhole, d, cell)));
  }

  mk::Tile H = mk::load_tile<false>(d_states + tile_at, Dk, mk::reader_of(cell));
  MK_UNROLL
  for (int c = Chunks - 1; c >= 0; --c) {
    if (c >= walk.chunks) continue;
    const int first = mk::walk_back(walk);
    const mk::Reader reader = mk::reader_of(cell, walk, first);
    if (reader.live == 0) continue;
    const size_t at = mk::offset_of(head.value, first) + row;
    outputs[c] =
        mk::multiply_add(mk::load_live_tile<false>(dy + at, step, reader), S[c], outputs[c]);
    recalls[c] =
        mk::multiply_add(mk::load_live_tile<false>(du + at, step, reader), S[c], recalls[c]);
    writes[c] =
        mk::multiply_add(mk::load_live_tile<false>(errors + at, step, reader), H, writes[c]);
    overlap[c] = mk::plus(overlap[c], mk::times(S[c], H));
    if (c == 0) continue;

    const auto record = records + mk::span_index<8>(head, first) * Record::kSize;
    const auto before = record + Record::kBefore;
    const size_t key_at = mk::offset_of(head.key, first);
    const mk::Tile keys =
        mk::load_decayed<Width>(k + key_at, head.key.step, before, before, d, reader);
    const mk::Tile queries = mk::load_decayed<Width>(q + key_at, head.key.step, before,
                                                     record + Record::kQueries, d, reader);
    H = mk::times(H, mk::load_whole_decay<Width>(record + Record::kWhole, d, cell));
    H = mk::multiply_add(mk::load_live_tile<true>(dy + at, step, reader),
                         mk::scaled(queries, scale), H);
    H = mk::multiply_add(mk::load_live_tile<true>(du + at, step, reader),
                         mk::scaled(keys, -record[Record::kWeights + 3 * cell.row]), H);
  }
}

const mk::Track projected = mk::by_head(head, 3 * Dk);
MK_UNROLL
for (int c = 0; c < Chunks; ++c) {
  const int first = span.first + 8 * c;
  if (first >= head.tokens) continue;
  const mk::Tile column_sums = mk::multiply(mk::tile_of(1.0f, 1.0f), overlap[c]);
  mk::store_rows(column_sums, overlaps + mk::span_index<8>(head, first) * Dk + d, 0, cell, 1);
  if (first + cell.row >= head.tokens) continue;
  device float* to = projections + mk::offset_of(projected, first) + d;
  mk::store_rows(outputs[c], to, projected.step, cell);
  mk::store_rows(recalls[c], to + Dk, projected.step, cell);
  mk::store_rows(writes[c], to + 2 * Dk, projected.step, cell);
}
