// The scan over chunks of 16 tokens, on tensor ops. See chunked.h for the algebra.
//
// Grid: x lane, y simdgroup, z head. A simdgroup owns 16 value rows, and keeps their state in
// registers, as pairs of fragments along Dk. An odd last fragment is paired with zeros.
// The state accumulates in float32; only its copy that enters a product is cut short.
#include "../fragments.h"
#include "chunked.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Width = PerKey ? Dk : 1;
constexpr int Pairs = (Dk + 31) / 32;
typedef mk::Record<16, Width> Record;
const mk::Head head = mk::locate(k_shape, v_shape, offsets, flags, thread_position_in_grid.z);
const mk::Corner corner = mk::fragment_corner(thread_index_in_simdgroup);
const size_t first_row = thread_position_in_grid.y * 16;
const size_t state_at = head.state + first_row * Dk;

mk::Fragment S[2 * Pairs] = {};
const uint stored = (head.flags & mk::kHasState) != 0 ? mk::kAllRows : 0;
MK_UNROLL
for (int d = 0; d < Dk; d += 16)
  S[d / 16] = mk::load_fragment(state + state_at + d, Dk, stored, corner);

for (int first = 0; first < head.tokens; first += 16) {
  const auto record = records + mk::span_index<16>(head, first) * Record::kSize;
  const uint live = mk::live_bits<16>(head, mask, first);
  const size_t key_at = head.key + first * head.key_step;
  const size_t value_at = head.value + first * head.value_step + first_row;

  mk::Fragment recalled = {}, read = {};
  MK_UNROLL
  for (int pair = 0; pair < Pairs; ++pair) {
    mk::Fragment keys[2] = {}, queries[2] = {};
    MK_UNROLL
    for (int n = 0; n < 2; ++n) {
      const int d = 32 * pair + 16 * n;
      if (d >= Dk) continue;
      keys[n] = mk::load_fragment(k + key_at + d, head.key_step, live, corner);
      queries[n] = mk::load_fragment(q + key_at + d, head.key_step, live, corner);
      if (PerKey) {
        const mk::Fragment before =
            mk::load_fragment(record + Record::kBefore + d, Width, mk::kAllRows, corner);
        keys[n] = mk::times(keys[n], before);
        queries[n] = mk::times(queries[n], before);
      }
    }
    mk::multiply_add<16, 32, false, true>(keys, S + 2 * pair, &recalled);
    mk::multiply_add<16, 32, false, true>(queries, S + 2 * pair, &read);
  }

  mk::Fragment errors = mk::load_fragment(v + value_at, head.value_step, live, corner);
  MK_UNROLL
  for (int band = 0; band < 8; band += 4) {
    const auto weights = record + Record::kWeights + 3 * mk::row_of(corner, band);
    const float a = weights[0], b = weights[1], c = weights[2];
    MK_UNROLL
    for (int i = band; i < band + 4; ++i) {
      errors.at[i] = a * errors.at[i] - b * recalled.at[i];
      read.at[i] *= c;
    }
  }
  mk::Fragment updates =
      mk::multiply(mk::load_fragment(record + Record::kInverse, 16, mk::kAllRows, corner), errors);
  const mk::Fragment attended =
      mk::multiply(mk::load_fragment(record + Record::kAttend, 16, mk::kAllRows, corner), updates);

  MK_UNROLL
  for (int band = 0; band < 8; band += 4) {
    const int row = mk::row_of(corner, band);
    const float shared_after = PerKey ? 1.0f : record[Record::kAfter + row];
    MK_UNROLL
    for (int i = band; i < band + 4; ++i) {
      updates.at[i] *= shared_after;
      if (first + row >= head.tokens) continue;
      y[value_at + row * head.value_step + mk::column_of(corner, i)] =
          static_cast<Element>(mk::has_bit(live, row) ? read.at[i] + attended.at[i] : 0.0f);
    }
  }

  const float shared_whole = PerKey ? 1.0f : record[Record::kWhole];
  MK_UNROLL
  for (int pair = 0; pair < Pairs; ++pair) {
    mk::Fragment keys[2] = {};
    MK_UNROLL
    for (int n = 0; n < 2; ++n) {
      const int d = 32 * pair + 16 * n;
      if (d >= Dk) continue;
      keys[n] = mk::load_fragment(k + key_at + d, head.key_step, live, corner);
      if (PerKey) {
        keys[n] = mk::times(
            keys[n], mk::load_fragment(record + Record::kAfter + d, Width, mk::kAllRows, corner));
      }
      MK_UNROLL
      for (int i = 0; i < 8; ++i) {
        S[d / 16].at[i] *=
            PerKey ? record[Record::kWhole + d + mk::column_of(corner, i)] : shared_whole;
      }
    }
    mk::multiply_add<32, 16, true, false>(&updates, keys, S + 2 * pair);
  }
}

MK_UNROLL
for (int d = 0; d < Dk; d += 16)
  mk::store_fragment(S[d / 16], new_state + state_at + d, Dk, corner);
