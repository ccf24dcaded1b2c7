// What a simdgroup computes once all its lanes have arrived.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.h"

namespace sim {

// The lanes of one simdgroup. A lane that has exited, or never existed, is null.
using Lanes = Thread* [kLanes];

inline void resolve_shuffle(const Lanes& lanes) {
  Bits sent[kLanes];
  for (int i = 0; i < kLanes; ++i) sent[i] = lanes[i] ? lanes[i]->bits : ~Bits{0};
  for (Thread* lane : lanes) {
    if (lane) lane->bits = lane->source < kLanes ? sent[lane->source] : ~Bits{0};
  }
  ++launch->counts.shuffles;
}

inline void resolve_reduce(const Lanes& lanes, const Thread& any) {
  const Reduction kind = any.reduction;
  const bool extreme = kind == Reduction::kMax || kind == Reduction::kMin;
  double total = extreme ? any.number : 0.0;
  for (Thread* lane : lanes) {
    if (!lane) continue;
    const double before = total, x = lane->number;
    total = !extreme                  ? total + x
            : kind == Reduction::kMax ? std::max(total, x)
                                      : std::min(total, x);
    if (any.flag) total = float(total);
    lane->number = kind == Reduction::kExclusiveSum ? before : total;
  }
  if (kind != Reduction::kInclusiveSum && kind != Reduction::kExclusiveSum) {
    for (Thread* lane : lanes) {
      if (lane) lane->number = total;
    }
  }
  ++launch->counts.shuffles;
}

// Calls visit(lane, element, row, column) for a matrix that is stored as rows x columns.
template <typename Visit>
void for_each_element(int rows, int columns, Visit visit) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const int row = (lane >> 4) * 4 + (lane >> 1 & 3), quarter = (lane >> 3 & 1) * 2 + (lane & 1);
    for (int i = 0; i < rows * columns / kLanes; ++i) {
      if (rows == 8) {
        visit(lane, i, row, 2 * quarter + i);
      } else {
        const int next = i / 8 * 16;  // the second fragment lies along the axis of 32
        visit(lane, i, row + i % 8 / 4 * 8 + (rows == 32 ? next : 0),
              4 * quarter + i % 4 + (columns == 32 ? next : 0));
      }
    }
  }
}

// Truncation is the worse of the two ways in which hardware might drop the bits.
inline float keep_11_bits(float x) {
  if (x != x) return x;
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  bits &= 0xffffe000;
  std::memcpy(&x, &bits, 4);
  return x;
}

// The layouts are those of the PTX manual's "Matrix Fragments for mma.m16n8k8", for tf32. The sum
// is rounded towards zero, as measurements of tensor cores have shown.
inline void multiply_on_tensor_cores(const Lanes& lanes) {
  float a[16][8], b[8][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane / 4, place = lane % 4;
    for (int i = 0; i < 4; ++i) {
      a[group + 8 * (i % 2)][place + 4 * (i / 2)] = keep_11_bits(lanes[lane]->a[i]);
    }
    for (int i = 0; i < 2; ++i) b[place + 4 * i][group] = keep_11_bits(lanes[lane]->b[i]);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + 8 * (i / 2), column = 2 * (lane % 4) + i % 2;
      double total = lanes[lane]->c[i];
      for (int k = 0; k < 8; ++k) total += double(a[row][k]) * b[k][column];
      const float nearest = float(total);
      const bool went_up = std::isfinite(nearest) && std::abs(nearest) > std::abs(total);
      lanes[lane]->c[i] = went_up ? std::nextafter(nearest, 0.0f) : nearest;
    }
  }
}

inline void resolve_multiply(const Lanes& lanes, const Thread& any) {
  if (std::count(lanes, lanes + kLanes, nullptr) > 0) {
    fault("the matrix operation at line %d needs all 32 lanes", any.line);
  }
  const Product p = any.product;
  launch->counts.matrix_ops += p.m * p.n * p.k / 512;
  if (p.unit == Unit::kTensorCore) return multiply_on_tensor_cores(lanes);
  const auto gather = [&](const float* Thread::* operand, int rows, int columns, bool transposed,
                          float(*to)[32]) {
    for_each_element(transposed ? columns : rows, transposed ? rows : columns,
                     [&](int lane, int i, int row, int column) {
                       const float x = (lanes[lane]->*operand)[i];
                       (transposed ? to[column][row] : to[row][column]) =
                           p.unit == Unit::kTensorOp ? keep_11_bits(x) : x;
                     });
  };
  float a[32][32], b[32][32];
  gather(&Thread::a, p.m, p.k, p.transpose_a, a);
  gather(&Thread::b, p.k, p.n, p.transpose_b, b);
  for_each_element(p.m, p.n, [&](int lane, int i, int row, int column) {
    float total = p.accumulate ? lanes[lane]->c[i] : 0.0f;
    for (int k = 0; k < p.k; ++k) total += a[row][k] * b[k][column];
    lanes[lane]->c[i] = total;
  });
}

}  // namespace sim
