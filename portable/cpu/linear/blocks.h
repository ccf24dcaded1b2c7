// A quantized weight, and the part of it that one task multiplies.
#pragma once

#include "linear/codes.h"
#include "linear/operands.h"

namespace mk {

// One matrix of N rows and K columns.
struct QuantizedWeight {
  Table codes, scales, biases;
  int64_t N, K, group;
};

// Rows [first, first + count) of a weight.
struct Block {
  const QuantizedWeight* weight = nullptr;
  int64_t first = 0, count = 0;
};

inline int64_t scale_size(const Table& table) {
  return kMode == Mode::affine ? table.item_size() : 1;
}

}  // namespace mk
