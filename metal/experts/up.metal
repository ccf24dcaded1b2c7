// The hidden values of a token's chosen experts, and then of the shared one, end to end.
//
// A simdgroup takes four of them, for the token on the grid's z. It reads four rows of the up
// projection and four of the gate's, and lane r applies the activation to row r.

#include "products.h"

namespace mk {

constant constexpr int kSwiglu = 0;
constant constexpr int kRelu2 = 1;

// Comparisons keep a NaN, which min and max would drop.
template <int Function>
inline float activated(float gate, float up, float limit, float slope) {
  if (Function == kSwiglu) return silu(gate) * up;
  if (Function == kRelu2) return up < 0.0f ? 0.0f : up * up;
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up;
  up = up < -limit ? -limit : up;
  return gate * sigmoid(slope * gate) * (up + 1.0f);
}

}  // namespace mk

// ---- Kernel body. The template has Bits, Group, Function and HasBias.

const int lane = static_cast<int>(thread_index_in_simdgroup);
const int first = static_cast<int>(thread_position_in_grid.y) * mk::kRows;
const size_t token = thread_position_in_grid.z;

// An index that names no expert reads the last one. The second kernel then writes NaN.
const bool is_shared = first >= top_k * hidden;
const int slot = metal::min(first / hidden, top_k - 1);
const uint index = static_cast<uint>(indices[token * top_k + slot]);
const size_t expert = metal::min(index, static_cast<uint>(experts - 1));
const size_t row = is_shared ? first - top_k * hidden : expert * hidden + first % hidden;

const auto gate_rows = mk::rows_of<Bits, Group>(
    is_shared ? shared_gate_codes : gate_codes, is_shared ? shared_gate_scales : gate_scales,
    is_shared ? shared_gate_biases : gate_biases, row, width);
const auto up_rows = mk::rows_of<Bits, Group>(is_shared ? shared_up_codes : up_codes,
                                              is_shared ? shared_up_scales : up_scales,
                                              is_shared ? shared_up_biases : up_biases, row, width);

mk::Run<mk::kRows> gates = {}, ups = {};
MK_NO_UNROLL
for (int column = lane * mk::kPiece; column < width; column += 32 * mk::kPiece) {
  const auto inputs = mk::load_run<mk::kPiece>(x + token * width + column);
  const auto up_piece = mk::load_piece<Bits, Group>(up_rows, width, column);
  const auto gate_piece =
      Function == mk::kRelu2 ? up_piece : mk::load_piece<Bits, Group>(gate_rows, width, column);
  mk::add_products(ups, up_piece, inputs);
  if (Function != mk::kRelu2) mk::add_products(gates, gate_piece, inputs);
}

float up = mk::transposed_sum<32>(ups.at, lane);
float gate = Function == mk::kRelu2 ? 0.0f : mk::transposed_sum<32>(gates.at, lane);
if (lane < mk::kRows) {
  up += mk::read_if(HasBias && !is_shared, up_bias, row + lane);
  gate += mk::read_if(HasBias && !is_shared, gate_bias, row + lane);
  const mk::Run<1> value = {{mk::activated<Function>(gate, up, limit, slope)}};
  mk::store_run(value, values + token * (top_k * hidden + shared) + first + lane);
}
