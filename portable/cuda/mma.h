// The product of tensor cores, for sm_80 and newer. Its operands are TF32: they have float32's
// range and 11 bits, and so hold any 16-bit input exactly. The sum is float32.
#include "../../metal/basics.h"

namespace mk {

// 16 rows of 8 columns. Lane 4 g + t holds columns 2 t and 2 t + 1 of row g, and then of row g + 8.
struct Slab {
  float at[4];
};

// Lane 4 g + t's part of an 8x8 right operand: rows 2 t and 2 t + 1 of column g.
struct Column {
  float upper, lower;
};

// a @ b + c. The instruction counts a lane's two terms of the sum as t and t + 4. We take them for
// 2 t and 2 t + 1 in both operands, so that a result can be the next left operand as it lies.
MK_INLINE Slab multiply_add(Slab a, Column b, Slab c) {
  const uint a0 = __float_as_uint(a.at[0]), a1 = __float_as_uint(a.at[2]);
  const uint a2 = __float_as_uint(a.at[1]), a3 = __float_as_uint(a.at[3]);
  const uint b0 = __float_as_uint(b.upper), b1 = __float_as_uint(b.lower);
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  return c;
}

// The nearest TF32. An operand that is not rounded first loses its low bits.
MK_INLINE float rounded(float x) {
  uint bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

MK_INLINE Slab rounded(Slab x) {
  return Slab{{rounded(x.at[0]), rounded(x.at[1]), rounded(x.at[2]), rounded(x.at[3])}};
}

// Two parts that add up to x exactly. A product reads the first without loss.
MK_INLINE float high_part(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000u); }
MK_INLINE float low_part(float x) { return x - high_part(x); }

// a @ b + c to about 20 bits, for sums that cancel.
MK_INLINE Slab precise_multiply_add(Slab a, Column b, Slab c) {
  Slab high, low;
  MK_UNROLL
  for (int i = 0; i < 4; ++i) {
    high.at[i] = high_part(a.at[i]);
    low.at[i] = low_part(a.at[i]);
  }
  const Column high_b = {high_part(b.upper), high_part(b.lower)};
  c = multiply_add(low, high_b, c);
  c = multiply_add(high, Column{low_part(b.upper), low_part(b.lower)}, c);
  return multiply_add(high, high_b, c);
}

}  // namespace mk
