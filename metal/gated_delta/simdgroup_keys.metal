// The end of step 3 of backward.h: dq, dk and dgamma of one chunk, from what project.metal wrote.
//
// Grid: x lane, y chunk and head. A lane takes one key channel at a time. The projections of S on
// each later dy_r and de_r follow S's own recurrence as t advances, so the states within the chunk
// are never formed. A gradient is a sum of them over r, decayed by Horner's rule.
#include "backward_tiles.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Width = PerKey ? Dk : 1;
const uint index = thread_position_in_grid.y;
const mk::Span span = mk::locate_span<8>(k_shape, v_shape, offsets, flags, sequences, index);
const mk::Head head = span.head;
const int first = span.first;
if (first >= head.tokens) return;
const mk::Cell cell = mk::tile_cell(thread_index_in_simdgroup);
const uint live = mk::live_bits<8>(head, mask, first);

// [r][s]: dy_r . e_s and du_r . e_s
mk::Tile output_error = mk::tile_of(0.0f, 0.0f), recall_error = output_error;
for (int row = 0; row < head.rows; row += 8) {
  const size_t at = head.value + first * head.value_step + row, step = head.value_step;
  const mk::Tile earlier = mk::load_columns(errors + at, step, live, cell);
  output_error = mk::multiply_add(mk::load_rows(dy + at, step, live, cell), earlier, output_error);
  recall_error = mk::multiply_add(mk::load_rows(du + at, step, live, cell), earlier, recall_error);
}
float rate[8];
MK_UNROLL
for (int t = 0; t < 8; ++t) rate[t] = mk::beta_at(head, beta, first + t, mk::has_bit(live, t));

for (int base = 0; base < Dk; base += 32) {
  // Lanes past the last channel repeat it and store nothing, as the shuffles need them.
  const bool real = base + int(thread_index_in_simdgroup) < Dk;
  const int channel = real ? base + int(thread_index_in_simdgroup) : Dk - 1;
  float gate[8], query[8], key[8], output[8], recall[8];
  MK_UNROLL
  for (int t = 0; t < 8; ++t) {
    const bool on = mk::has_bit(live, t);
    const size_t key_at = head.key + (first + t) * head.key_step + channel;
    const size_t projection_at = mk::by_head(head, first + t, 3 * Dk) + channel;
    gate[t] = on ? mk::decay_at<Width>(head, gamma, first + t, PerKey ? channel : 0) : 1.0f;
    query[t] = scale * mk::read_if(on, q, key_at);
    key[t] = rate[t] * mk::read_if(on, k, key_at);
    output[t] = mk::read_if(on, projections, projection_at);
    recall[t] = mk::read_if(on, projections, projection_at + Dk);
  }

  float overlap = overlaps[size_t(index) * Dk + channel];
  MK_UNROLL
  for (int t = 0; t < 8; ++t) {
    const bool on = mk::has_bit(live, t);
    float d_gate = overlap;
    float d_key =
        mk::read_if(on, projections, mk::by_head(head, first + t, 3 * Dk) + 2 * Dk + channel);
    overlap = gate[t] * overlap + key[t] * d_key;
    MK_UNROLL
    for (int r = 7; r > t; --r) {
      const float with_output = mk::entry(output_error, r, t),
                  with_recall = mk::entry(recall_error, r, t);
      d_gate = gate[r] * (d_gate + query[r] * output[r] - key[r] * recall[r]);
      d_key = gate[r] * (d_key + query[r] * with_output - key[r] * with_recall);
      output[r] = gate[t] * output[r] + key[t] * with_output;
      recall[r] = gate[t] * recall[r] + key[t] * with_recall;
    }
    const float own = mk::entry(output_error, t, t);
    if (real && first + t < head.tokens) {
      const size_t at = mk::by_head(head, first + t, Dk) + channel;
      dq[at] = on ? scale * (gate[t] * output[t] + key[t] * own) : 0.0f;
      dk[at] = on ? rate[t] * (d_key + query[t] * own - gate[t] * recall[t]) : 0.0f;
      d_decay[at] = on ? d_gate + query[t] * output[t] - key[t] * recall[t] : 0.0f;
    }
  }
}
