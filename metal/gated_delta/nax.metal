// The scan over chunks of 16 tokens, on tensor ops. See chunked.h for the algebra.
//
// Grid: x lane, y simdgroup, z head. A simdgroup owns 16 value rows, and keeps their state in
// registers, as pairs of fragments along Dk. An odd last fragment is paired with zeros.
// The state accumulates in float32; only its copy that enters a product is cut short.
//
// Every simdgroup needs all of a chunk's q once and its k twice, and has no registers to keep them.
// So the `Groups` simdgroups of a threadgroup fetch them once, into threadgroup memory: at most
// 32 KiB, for float32 at Dk = 256. With per-key decay they read the record's copies instead.
//
// A triangular product would carry a NaN or an infinity to earlier tokens. So in a chunk that has
// one, the entries that it spoils are zero during those products, and NaN afterwards.
#include "chunked_fragments.h"

// ---- Kernel body. MLX writes the signature. ----
typedef mk::Record<16, PerKey ? Dk : 1> Record;
constexpr int kShared = PerKey ? 1 : (Dk + 31) / 32 * mk::kSharedPair;
threadgroup Element keys[kShared];
threadgroup Element queries[kShared];
const uint in_group = simdgroup_index_in_threadgroup * 32 + thread_index_in_simdgroup;
const uint index = thread_position_in_grid.z, Hv = v_shape[2];
const size_t state_size = size_t(v_shape[3]) * Dk;
// An index of 16 bits tells the compiler that offsets within the state fit one register.
const int first_row = ushort(thread_position_in_grid.y) * 16;
const mk::Corner corner = mk::fragment_corner(thread_index_in_simdgroup);
const mk::Rows own = mk::own_rows(corner);
// The same corner within the head's state, and within a chunk of its values.
const mk::Corner in_state = {first_row + corner.row, corner.column};
const mk::Corner in_values = {corner.row, first_row + corner.column};

mk::PairedState<Dk> S = {{}, k_shape[3]};
if ((flags & mk::kHasState) != 0) {
  const auto from = state + index * state_size;
  MK_UNROLL
  for (int d = 0; d < Dk; d += 32) {
    S.at[d / 32] = mk::load_pair<Dk>(from, d, Dk, mk::own_rows(in_state), in_state);
  }
}

for (int piece = 0; piece < pieces; ++piece) {
  const mk::Head head =
      mk::locate(k_shape, v_shape, offsets, flags, index / Hv * pieces + piece, index % Hv);
  for (int first = 0; first < head.tokens; first += 16) {
    const mk::Chunk chunk = mk::chunk_at<16>(head, mask, first);
    const size_t value_at = mk::offset_of(head.value, first);
    const auto record = records + mk::span_index<16>(head, first) * Record::kSize;
    mk::Fragment outputs = {}, updates = {};

    if (chunk.live != 0) {
      if (!PerKey) {
        const size_t key_at = mk::offset_of(head.key, first);
        threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        mk::share_chunk<Dk, Groups>(k + key_at, head.key.step, chunk, in_group, keys);
        mk::share_chunk<Dk, Groups>(q + key_at, head.key.step, chunk, in_group, queries);
        threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      }
      const mk::Rows rows = mk::rows_to_read(chunk, corner);
      const auto weights = record + Record::kWeights;
      // Without the terms that erase, the queries go first, or the kernel would spill.
      mk::Fragment from_state = {};
      if (!Erases) from_state = mk::outputs_from_state<PerKey, Record>(S, record, queries, corner);
      const mk::Fragment recalled = !Erases ? mk::Fragment{}
                                    : PerKey
                                        ? mk::read_state<false>(S, record + Record::kBefore, corner)
                                        : mk::read_state<true>(S, keys, corner);
      const mk::Fragment values = mk::load_fragment(v + value_at, head.value.step, rows, in_values);
      mk::Fragment errors = mk::minus(mk::weighted(values, weights, 3, corner),
                                      mk::weighted(recalled, weights + 1, 3, corner));
      const bool is_spoiled = mk::has_non_finite(errors);
      uint spoiled = 0;
      if (is_spoiled) {
        spoiled = mk::non_finite_so_far(errors, corner);
        errors = mk::filled(errors, spoiled, 0.0f);
      }
      const mk::Fragment inverse = mk::load_fragment(record + Record::kInverse, 16, own, corner);
      updates = Erases ? mk::multiply_add(inverse, mk::split(errors), mk::Fragment{}) : errors;
      if (is_spoiled) updates = mk::filled(updates, spoiled, 0.0f);

      if (Erases) from_state = mk::outputs_from_state<PerKey, Record>(S, record, queries, corner);
      // `channels` is never zero. Asking keeps this load beside its product: see `PairedState`.
      mk::Fragment attend = {};
      if (Erases || S.channels > 0) {
        attend = mk::load_fragment(record + Record::kAttend, 16, own, corner);
      }
      outputs = mk::multiply_add(attend, mk::split(updates), from_state);
      if (is_spoiled) {
        outputs = mk::filled(outputs, spoiled, NAN);
        updates = mk::filled(updates, spoiled, NAN);
      }
    }
    // The outputs leave their registers before the update needs them.
    mk::store_tokens(outputs, y + value_at, head.value.step, chunk, in_values);
    if (chunk.live == 0) continue;

    const auto after = record + Record::kAfter;
    mk::decay_state<PerKey>(S, record + Record::kWhole, corner);
    if (PerKey) {
      mk::add_to_state<false>(S, updates, after, corner);
    } else {
      mk::add_to_state<true>(S, mk::weighted(updates, after, 1, corner), keys, corner);
    }
  }

  device float* to = mk::state_after(head, pieces, new_state, stopped, state_size);
  MK_UNROLL
  for (int d = 0; d < Dk; d += 32) mk::store_pair<Dk>(S.at[d / 32], to, d, in_state);
}
