// An RMS norm over each `Size` of a token's `Width` channels, with a gate before or after it.
//
// Grid: x lane, y simdgroup, z token and norm. A threadgroup owns one norm, and its threads take
// the runs of four channels in turn. The gate is read from the projection in which it lies.
#include "common.h"

// ---- Kernel body. MLX writes the signature. ----
constexpr int Norms = Width / Size, Threads = Groups * 32,
              Runs = (Size / 4 + Threads - 1) / Threads;
threadgroup float partial_sums[Groups];
const uint token = thread_position_in_grid.z / Norms;
const uint first = thread_position_in_grid.z % Norms * Size;
const uint index = simdgroup_index_in_threadgroup * 32 + thread_index_in_simdgroup;
const mk::Row row = {token, 1, flags};  // tokens are independent, so each counts as a row
const mk::Columns gate_columns = {GateWidth, GateStart, GateSize, GateStride};
const bool live = mk::is_unmasked(row, mask, 0);

// A thread past the last run repeats it, and adds and stores nothing.
float values[Runs][4], squares = 0.0f;
MK_UNROLL
for (int r = 0; r < Runs; ++r) {
  const uint wanted = 4 * (r * Threads + index), c = metal::min(wanted, uint(Size - 4));
  float gates[4], weights[4];
  mk::load_floats<4>(values[r], x + mk::token_at(row, 0, Width) + (first + c));
  mk::load_floats<4>(gates, z + mk::element_at(row, 0, gate_columns, first + c));
  if (Normed) mk::load_floats<4>(weights, norm_weight + (SharedWeight ? c : first + c));
  MK_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float gated = values[r][i] * (SiluGate ? mk::silu(gates[i]) : mk::sigmoid(gates[i]));
    const float measured = GateLast ? values[r][i] : gated;
    squares += wanted < Size ? measured * measured : 0.0f;
    values[r][i] = Normed ? gated * weights[i] : gated;
  }
}

squares = simd_sum(squares);
if (Normed && Groups > 1) {
  if (thread_index_in_simdgroup == 0) partial_sums[simdgroup_index_in_threadgroup] = squares;
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  squares = 0.0f;
  MK_UNROLL
  for (int group = 0; group < Groups; ++group) squares += partial_sums[group];
}
const float norm = Normed ? metal::precise::rsqrt(squares / Size + eps) : 1.0f;

MK_UNROLL
for (int r = 0; r < Runs; ++r) {
  const uint c = 4 * (r * Threads + index);
  MK_UNROLL
  for (int i = 0; i < 4; ++i) values[r][i] = live ? values[r][i] * norm : 0.0f;
  if (c < Size) mk::store_floats<4>(values[r], y + mk::token_at(row, 0, Width) + (first + c));
}
