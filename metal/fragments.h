// 16x16 fragments on Metal Performance Primitives. This header needs Metal 4.
//
// A lane holds four neighbours in row r, then the same four in row r + 8. That is the layout of
// cooperative tensors under relaxed precision, where an operand keeps about 11 bits.
#include "basics.h"
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
#include <metal_tensor>

namespace mk {

struct Fragment {
  float at[8];
};

// The first row and the first column that a lane holds.
struct Corner {
  int row;
  int column;
};

inline Corner fragment_corner(uint lane) {
  return Corner{int(((lane >> 2) & 4) | ((lane >> 1) & 3)), int((lane & 8) | ((lane << 2) & 4))};
}

inline int row_of(Corner corner, int i) { return corner.row + 8 * (i / 4); }

inline int column_of(Corner corner, int i) { return corner.column + i % 4; }

// Sixteen rows that lie `step` apart. A row whose bit in `live` is clear is zero, and is not read.
template <typename Pointer>
inline Fragment load_fragment(Pointer from, size_t step, uint live, Corner corner) {
  Fragment result;
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int row = row_of(corner, i);
    result.at[i] = read_if(has_bit(live, row), from, row * step + column_of(corner, i));
  }
  return result;
}

inline void store_fragment(Fragment x, device float* to, size_t step, Corner corner) {
  MK_UNROLL
  for (int i = 0; i < 8; ++i) to[row_of(corner, i) * step + column_of(corner, i)] = x.at[i];
}

inline Fragment times(Fragment a, Fragment b) {
  MK_UNROLL
  for (int i = 0; i < 8; ++i) a.at[i] *= b.at[i];
  return a;
}

// c += a @ b, each as one or two fragments. The hardware has no 16x16x16: N or K must be 32.
template <int N, int K, bool TransposeA, bool TransposeB>
inline void multiply_add(const thread Fragment* a, const thread Fragment* b, thread Fragment* c) {
  constexpr auto shape = mpp::tensor_ops::matmul2d_descriptor(
      16, N, K, TransposeA, TransposeB, true,
      mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<shape, metal::execution_simdgroup> product;
  auto left = product.template get_left_input_cooperative_tensor<float, float, float>();
  auto right = product.template get_right_input_cooperative_tensor<float, float, float>();
  auto total = product.template get_destination_cooperative_tensor<
      metal::remove_addrspace_t<decltype(left)>, metal::remove_addrspace_t<decltype(right)>,
      float>();
  MK_UNROLL
  for (short i = 0; i < K / 2; ++i) left[i] = a[i / 8].at[i % 8];
  MK_UNROLL
  for (short i = 0; i < 16; ++i) right[i] = b[i / 8].at[i % 8];
  MK_UNROLL
  for (short i = 0; i < N / 2; ++i) total[i] = c[i / 8].at[i % 8];
  product.run(left, right, total);
  MK_UNROLL
  for (short i = 0; i < N / 2; ++i) c[i / 8].at[i % 8] = total[i];
}

// parts[0] + parts[1] = x, and a product reads parts[0] without loss.
inline void split(Fragment x, thread Fragment* parts) {
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    parts[0].at[i] = as_type<float>(as_type<uint>(x.at[i]) & 0xffff0000u);
    parts[1].at[i] = x.at[i] - parts[0].at[i];
  }
}

// a @ b to about 18 bits, for sums that cancel. The low part of b rides in the half of the product
// that would otherwise be padding.
inline Fragment multiply(Fragment a, Fragment b) {
  Fragment left[2], right[2], products[2] = {};
  split(a, left);
  split(b, right);
  multiply_add<32, 16, false, false>(left, right, products);
  multiply_add<32, 16, false, false>(left + 1, right, products);
  MK_UNROLL
  for (int i = 0; i < 8; ++i) products[0].at[i] += products[1].at[i];
  return products[0];
}

}  // namespace mk
