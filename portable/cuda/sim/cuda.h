// A stand-in for what NVRTC gives a kernel without any header, on the simulator's runtime.
#include "sim/abi.h"
#include "sim/narrow.h"

#define __device__
#define __global__
#define __forceinline__ inline

typedef unsigned long size_t;

namespace sim {

struct Dim3 {
  unsigned x, y, z;
};

inline Dim3 along_all_axes(Attribute which) {
  return Dim3{attribute(which, 0), attribute(which, 1), attribute(which, 2)};
}

// What a `__shared__` declaration is rewritten to: one object for the whole block.
template <typename T, int Index>
inline T& shared() {
  return *static_cast<T*>(threadgroup_variable(Index, sizeof(T)));
}

// A GPU would stop at the first wide access through a pointer that is not as it was promised.
inline void* checked_alignment(const void* pointer, Bits bytes) {
  require(reinterpret_cast<Bits>(pointer) % bytes == 0, "a pointer is not aligned as promised");
  return const_cast<void*>(pointer);
}

}  // namespace sim

#define __builtin_assume_aligned sim::checked_alignment

#define threadIdx sim::along_all_axes(sim::Attribute::thread_position_in_threadgroup)
#define blockIdx sim::along_all_axes(sim::Attribute::threadgroup_position_in_grid)
#define blockDim sim::along_all_axes(sim::Attribute::threads_per_threadgroup)
#define gridDim sim::along_all_axes(sim::Attribute::threadgroups_per_grid)

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

#define expf __builtin_expf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define rintf __builtin_rintf
#define __popc __builtin_popcount
#define __cosf __builtin_cosf
#define __sinf __builtin_sinf
#define log1pf __builtin_log1pf
inline float rsqrtf(float x) { return 1.0f / __builtin_sqrtf(x); }

// A lane that the mask leaves out, or that has returned, hands over NaN.
inline float __shfl_sync(unsigned mask, float x, int lane) {
  const unsigned source = (mask >> lane % 32 & 1) != 0 ? lane % 32 : 32;
  return __uint_as_float(unsigned(sim::shuffle(__float_as_uint(x), source, 0)));
}

inline float __shfl_xor_sync(unsigned mask, float x, int distance) {
  return __shfl_sync(mask, x, sim::attribute(sim::Attribute::thread_index_in_simdgroup) ^ distance);
}

inline int __any_sync(unsigned, int x) {
  return sim::reduce(sim::Reduction::kMax, x != 0, false, 0) != 0;
}

#define __syncthreads() sim::barrier(true, true, __LINE__)

// An `asm` statement becomes a call of the function with its opcode's name, on its operands in the
// order of the instruction.
namespace sim::ptx {

inline void cvt_rn_f16_f32(unsigned short& to, float x) { to = Narrow<10>(x).bits; }

inline void cvt_f32_f16(float& to, unsigned short bits) {
  to = __builtin_bit_cast(Narrow<10>, bits);
}

// To the nearest, and away from zero on a tie.
inline void cvt_rna_tf32_f32(unsigned& to, float x) {
  to = x != x ? 0x7fffe000u : (__float_as_uint(x) + 0x1000u) & 0xffffe000u;
}

inline void prefetch_global_L1(const void*) {}

inline void mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32(float& d0, float& d1, float& d2,
                                                               float& d3, unsigned a0, unsigned a1,
                                                               unsigned a2, unsigned a3,
                                                               unsigned b0, unsigned b1, float c0,
                                                               float c1, float c2, float c3) {
  const float a[] = {__uint_as_float(a0), __uint_as_float(a1), __uint_as_float(a2),
                     __uint_as_float(a3)};
  const float b[] = {__uint_as_float(b0), __uint_as_float(b1)};
  float c[] = {c0, c1, c2, c3};
  multiply({16, 8, 8, false, false, true, Unit::kTensorCore}, a, b, c, 0);
  d0 = c[0], d1 = c[1], d2 = c[2], d3 = c[3];
}

}  // namespace sim::ptx

#pragma GCC poison double
