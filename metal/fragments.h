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

// The rows of memory that a lane reads for its two rows of a fragment: `first`, and `first + gap`.
struct Rows {
  int first, gap;
};

inline Rows own_rows(Corner corner) { return Rows{corner.row, 8}; }

// One or two fragments from rows that lie `step` apart. Two deal out their 32 columns so that a
// lane holds eight neighbours. A product is the same, as long as all its operands are loaded alike.
template <int Count, typename Pointer>
MK_INLINE void load_fragments(thread Fragment* to, Pointer from, int step, Rows rows,
                              Corner corner) {
  const auto own = from + (rows.first * step + Count * corner.column);
  MK_UNROLL
  for (int band = 0; band < 2; ++band) {
    const auto run = load_run<4 * Count>(own + band * rows.gap * step);
    MK_UNROLL
    for (int i = 0; i < 4 * Count; ++i) to[i / 4].at[4 * band + i % 4] = run.at[i];
  }
}

template <typename Pointer>
MK_INLINE Fragment load_fragment(Pointer from, int step, Rows rows, Corner corner) {
  Fragment result;
  load_fragments<1>(&result, from, step, rows, corner);
  return result;
}

template <int Count>
MK_INLINE void store_fragments(const thread Fragment* from, device float* to, int step,
                               Corner corner) {
  device float* own = to + (corner.row * step + Count * corner.column);
  MK_UNROLL
  for (int band = 0; band < 2; ++band) {
    Run<4 * Count> run;
    MK_UNROLL
    for (int i = 0; i < 4 * Count; ++i) run.at[i] = from[i / 4].at[4 * band + i % 4];
    store_run(run, own + band * 8 * step);
  }
}

// Columns [d, d + 32) of rows that have `Size`. If only 16 are left, the second fragment is zero.
struct Pair {
  Fragment at[2];
};

// In memory, each 32 columns start `PairStep` after those before.
template <int Size, int PairStep = 32, typename Pointer>
MK_INLINE Pair load_pair(Pointer from, int d, int step, Rows rows, Corner corner) {
  const auto columns = from + d / 32 * PairStep;
  Pair pair = {};
  if (d + 32 <= Size) {
    load_fragments<2>(pair.at, columns, step, rows, corner);
  } else {
    load_fragments<1>(pair.at, columns, step, rows, corner);
  }
  return pair;
}

template <int Size>
MK_INLINE void store_pair(Pair pair, device float* to, int d, Corner corner) {
  if (d + 32 <= Size) {
    store_fragments<2>(pair.at, to + d, Size, corner);
  } else {
    store_fragments<1>(pair.at, to + d, Size, corner);
  }
}

MK_INLINE Pair times(Pair a, Pair b) {
  MK_UNROLL
  for (int i = 0; i < 16; ++i) a.at[i / 8].at[i % 8] *= b.at[i / 8].at[i % 8];
  return a;
}

MK_INLINE Pair scaled(Pair a, float factor) {
  MK_UNROLL
  for (int i = 0; i < 16; ++i) a.at[i / 8].at[i % 8] *= factor;
  return a;
}

// c += a @ b, each as one or two fragments. The hardware has no 16x16x16: N or K must be 32.
template <int N, int K, bool TransposeA, bool TransposeB>
MK_INLINE void multiply_add(const thread Fragment* a, const thread Fragment* b,
                            thread Fragment* c) {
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

// Two fragments that add up to x exactly. A product reads the first without loss.
MK_INLINE Pair split(Fragment x) {
  Pair parts;
  MK_UNROLL
  for (int i = 0; i < 8; ++i) {
    parts.at[0].at[i] = as_type<float>(as_type<uint>(x.at[i]) & 0xffff0000u);
    parts.at[1].at[i] = x.at[i] - parts.at[0].at[i];
  }
  return parts;
}

MK_INLINE Fragment sum_of(Pair parts) {
  MK_UNROLL
  for (int i = 0; i < 8; ++i) parts.at[0].at[i] += parts.at[1].at[i];
  return parts.at[0];
}

MK_INLINE Fragment minus(Fragment a, Fragment b) {
  MK_UNROLL
  for (int i = 0; i < 8; ++i) a.at[i] -= b.at[i];
  return a;
}

// a @ b + c to about 18 bits, for sums that cancel. It takes b split, as the low part rides in the
// half of the product that would otherwise be padding.
MK_INLINE Fragment multiply_add(Fragment a, Pair b, Fragment c) {
  const Pair left = split(a);
  Pair products = {{c, {}}};
  multiply_add<32, 16, false, false>(left.at, b.at, products.at);
  multiply_add<32, 16, false, false>(left.at + 1, b.at, products.at);
  return sum_of(products);
}

// All lanes get the same answer. It is also true if a lane's sum overflows, which costs only time.
MK_INLINE bool has_non_finite(Fragment x) {
  float total = x.at[0];
  MK_UNROLL
  for (int i = 1; i < 8; ++i) total += x.at[i];
  return simd_any(!metal::isfinite(total));
}

// A bit for each of a lane's elements: whether it, or one above it in its column, is not finite.
MK_INLINE uint non_finite_so_far(Fragment x, Corner corner) {
  uint so_far = 0;
  MK_UNROLL
  for (int i = 0; i < 8; ++i) so_far |= uint(!metal::isfinite(x.at[i])) << i;
  // Each round joins two blocks of rows, whose lanes lie 2, 4 and then 16 apart. It is rarely
  // run, and stays rolled so as to take no registers from the rest of a kernel.
  uint in_block = so_far;
  MK_NO_UNROLL
  for (int level = 0; level < 3; ++level) {
    const uint in_other = simd_shuffle_xor(in_block, ushort(level < 2 ? 2 << level : 16));
    so_far |= has_bit(corner.row, level) ? in_other : 0;
    in_block |= in_other;
  }
  const uint in_upper_half = in_block & 0xf;
  return so_far | in_upper_half << 4;
}

// With `value` in those of a lane's elements whose bit is set.
MK_INLINE Fragment filled(Fragment x, uint bits, float value) {
  MK_UNROLL
  for (int i = 0; i < 8; ++i) x.at[i] = has_bit(bits, i) ? value : x.at[i];
  return x;
}

}  // namespace mk
