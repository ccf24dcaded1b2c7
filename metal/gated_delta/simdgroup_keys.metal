// The end of step 3 of backward.h: dq, dk and dgamma of one chunk, from what project.metal wrote.
//
// Grid: x lane, y head and 32 key channels, z chunk. A lane takes one channel. The projections of S
// on each later dy_r and de_r follow S's own recurrence as t advances, so the states within the
// chunk are never formed. A gradient is a sum of them over r, decayed by Horner's rule.
#include "../blocks.h"
#include "backward.h"

namespace mk {

// A tile of [token][token], with zeros wherever either is not live.
MK_INLINE Tile only_live_pairs(Tile tile, Reader reader) {
  return only_live<true>(only_live<false>(tile, reader.live, reader.cell), reader.live,
                         reader.cell);
}

}  // namespace mk

// ---- Kernel body. MLX writes the signature. ----
constexpr int Groups = (Dk + 31) / 32;
const uint h = thread_position_in_grid.y / Groups, group = thread_position_in_grid.y % Groups;
const mk::Span span =
    mk::locate_span<8>(k_shape, v_shape, offsets, flags, sequences, thread_position_in_grid.z, h);
const mk::Head head = span.head;
const int first = span.first, lane = thread_index_in_simdgroup;
if (first >= head.tokens) return;
const mk::Chunk chunk = mk::chunk_at<8>(head, mask, first);
const mk::Reader reader = mk::reader_of(mk::tile_cell(lane), chunk);
const mk::Track projected = mk::by_head(head, 3 * Dk), gradient = mk::by_head(head, Dk);

// [r][s]: dy_r . e_s and du_r . e_s
mk::Tile output_error = mk::zero_tile(), recall_error = mk::zero_tile();
for (int row = 0; row < head.rows; row += 16) {
  const size_t at = mk::offset_of(head.value, first) + row;
  const int step = head.value.step;
  const auto earlier = mk::load_block<2, true>(errors + at, step, reader);
  output_error =
      mk::multiply_add(mk::load_block<2, false>(dy + at, step, reader), earlier, output_error);
  recall_error =
      mk::multiply_add(mk::load_block<2, false>(du + at, step, reader), earlier, recall_error);
}
output_error = mk::only_live_pairs(output_error, reader);
recall_error = mk::only_live_pairs(recall_error, reader);

const auto betas = beta + mk::offset_of(head.gate, first);
float rate[8];
MK_UNROLL
for (int t = 0; t < 8; ++t) rate[t] = mk::read_live(betas, head.gate.step, chunk, t);

// Lanes past the last channel repeat it and store nothing, as the shuffles need them.
const int wanted = group * 32 + lane, channel = metal::min(wanted, Dk - 1);
const size_t key_at = mk::offset_of(head.key, first) + channel;
const auto projection = projections + mk::offset_of(projected, first) + channel;
const mk::Run<8> gates = mk::load_gates<8, PerKey ? Dk : 1>(head, gamma, first, chunk, channel);
float query[8], key[8], output[8], recall[8], write[8];
MK_UNROLL
for (int t = 0; t < 8; ++t) {
  query[t] = scale * mk::read_live(q + key_at, head.key.step, chunk, t);
  key[t] = rate[t] * mk::read_live(k + key_at, head.key.step, chunk, t);
  output[t] = mk::read_live(projection, projected.step, chunk, t);
  recall[t] = mk::read_live(projection + Dk, projected.step, chunk, t);
  write[t] = mk::read_live(projection + 2 * Dk, projected.step, chunk, t);
}

float overlap = overlaps[mk::span_index<8>(head, first) * Dk + channel];
MK_UNROLL
for (int t = 0; t < 8; ++t) {
  if (t >= chunk.count) return;
  const float gate = gates.at[t];
  float d_gate = overlap, d_key = write[t];
  overlap = gate * overlap + key[t] * write[t];
  MK_UNROLL
  for (int r = 7; r > t; --r) {
    const float with_output = mk::entry(output_error, r, t);
    const float with_recall = mk::entry(recall_error, r, t);
    d_gate = gates.at[r] * (d_gate + query[r] * output[r] - key[r] * recall[r]);
    d_key = gates.at[r] * (d_key + query[r] * with_output - key[r] * with_recall);
    output[r] = gate * output[r] + key[t] * with_output;
    recall[r] = gate * recall[r] + key[t] * with_recall;
  }
  const float own = mk::entry(output_error, t, t);
  const float d_query = scale * (gate * output[t] + key[t] * own);
  d_key = rate[t] * (d_key + query[t] * own - gate * recall[t]);
  d_gate += query[t] * output[t] - key[t] * recall[t];

  if (Dk % 32 != 0 && wanted >= Dk) continue;
  const size_t at = mk::offset_of(gradient, first + t) + channel;
  const bool is_live = mk::has_bit(chunk.live, t);
  dq[at] = is_live ? d_query : 0.0f;
  dk[at] = is_live ? d_key : 0.0f;
  d_decay[at] = is_live ? d_gate : 0.0f;
}
