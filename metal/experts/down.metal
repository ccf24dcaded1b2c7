// The experts' down projections of their hidden values, weighted and summed.
//
// A threadgroup takes four outputs of the token on the grid's z. Its four simdgroups take the
// chosen experts in turn, and then a quarter each of the shared expert's columns.

#include "products.h"

namespace mk {

constant constexpr int kParts = 4;

// Adds `weight` times this lane's share of the products: from piece `first`, every `step` pieces.
template <int Bits, int Group, typename Scale, typename Pointer>
MK_INLINE void add_expert(thread Run<kRows>& totals, float weight, Rows<Scale> rows, int columns,
                          Pointer values, int first, int step) {
  Run<kRows> sums = {};
  MK_NO_UNROLL
  for (int column = first * kPiece; column < columns; column += step * kPiece) {
    const auto inputs = load_run<kPiece>(values + column);
    add_products(sums, load_piece<Bits, Group>(rows, columns, column), inputs);
  }
  MK_UNROLL
  for (int r = 0; r < kRows; ++r) totals.at[r] += weight * sums.at[r];
}

}  // namespace mk

// ---- Kernel body. The template has Bits, Group and HasBias.

threadgroup float partial[mk::kParts * mk::kRows];

const int lane = static_cast<int>(thread_index_in_simdgroup);
const int part = static_cast<int>(simdgroup_index_in_threadgroup);
const int first = static_cast<int>(thread_position_in_grid.y) / mk::kParts * mk::kRows;
const size_t token = thread_position_in_grid.z;
const auto own_values = values + token * (top_k * hidden + shared);

mk::Run<mk::kRows> totals = {};
float added = 0.0f;  // the weighted biases of row `lane % 4`
MK_NO_UNROLL
for (int slot = part; slot < top_k; slot += mk::kParts) {
  const uint index = static_cast<uint>(indices[token * top_k + slot]);
  const size_t expert = metal::min(index, static_cast<uint>(experts - 1));
  const size_t row = expert * width + first;
  const float given = static_cast<float>(weights[token * top_k + slot]);
  const float weight = index == expert ? given : as_type<float>(0x7fc00000u);
  const auto rows = mk::rows_of<Bits, Group>(down_codes, down_scales, down_biases, row, hidden);
  mk::add_expert<Bits, Group>(totals, weight, rows, hidden, own_values + slot * hidden, lane, 32);
  if (HasBias) added += weight * static_cast<float>(down_bias[row + lane % mk::kRows]);
}
if (shared > 0) {
  const float weight = has_logit ? mk::sigmoid(static_cast<float>(shared_logit[token])) : 1.0f;
  const auto rows = mk::rows_of<Bits, Group>(shared_down_codes, shared_down_scales,
                                             shared_down_biases, first, shared);
  mk::add_expert<Bits, Group>(totals, weight, rows, shared, own_values + top_k * hidden,
                              32 * part + lane, 32 * mk::kParts);
}

const float total = mk::transposed_sum<32>(totals.at, lane) + added;
if (lane < mk::kRows) partial[part * mk::kRows + lane] = total;
threadgroup_barrier(metal::mem_flags::mem_threadgroup);
if (part == 0 && lane < mk::kRows) {
  mk::Run<1> sum = {};
  MK_UNROLL
  for (int i = 0; i < mk::kParts; ++i) sum.at[0] += partial[i * mk::kRows + lane];
  mk::store_run(sum, y + token * width + first + lane);
}
