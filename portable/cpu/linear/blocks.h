// A quantized weight, and the part of it that one task multiplies.
#pragma once

#include "linear/codes.h"
#include "linear/operands.h"

namespace mk {

// One matrix of N rows and K columns.
struct QuantizedWeight {
  Table codes, scales, biases;
  int64_t N, K, group;

  // Without gaps, the scales and biases of several rows can be read as one row.
  bool has_gaps_in_scales() const {
    const int64_t groups = K >> __builtin_ctzll(group);
    return scales.row_step != groups * scales.step || biases.row_step != groups * biases.step;
  }

  // Those of `count` groups from the start of a row on. It may write a vector more.
  void read_scales(int64_t row, int64_t count, float* own_scales, float* own_biases) const {
    if constexpr (kMode == Mode::affine) {
      scales.read(row, 0, count, 0, own_scales);
      return biases.read(row, 0, count, 0, own_biases);
    }
    const uint8_t* __restrict bytes = reinterpret_cast<const uint8_t*>(scales.row(row));
    for (int64_t i = 0, step = scales.step; i < count; ++i) own_scales[i] = float_of(bytes[i * step]);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec found = scales_of(load_words(own_scales + i));
      store(own_scales + i, found);
      store(own_biases + i, biases_of(found));
    }
  }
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
