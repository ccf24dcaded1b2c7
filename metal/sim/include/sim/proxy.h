// Takes the runtime's place when a kernel is compiled for a real GPU, to be read and never run.
//
// The target is an AMD GPU with 32 lanes. What lanes do together becomes an opaque instruction,
// which holds its operands in registers and leaves memory alone.
#pragma once

// Every function from here on may run on the GPU.
#pragma clang force_cuda_host_device begin

#include "abi.h"

namespace sim {

constexpr unsigned kThreadgroup[] = {SIM_THREADGROUP};

inline unsigned in_threadgroup(int axis) {
  if (axis == 0) return __builtin_amdgcn_workitem_id_x();
  if (axis == 1) return kThreadgroup[1] == 1 ? 0 : __builtin_amdgcn_workitem_id_y();
  return kThreadgroup[2] == 1 ? 0 : __builtin_amdgcn_workitem_id_z();
}

inline unsigned threadgroup_in_grid(int axis) {
  if (axis == 0) return __builtin_amdgcn_workgroup_id_x();
  return axis == 1 ? __builtin_amdgcn_workgroup_id_y() : __builtin_amdgcn_workgroup_id_z();
}

// A value that all lanes share, and that the compiler cannot know.
inline unsigned unknown() {
  unsigned value;
  asm("; unknown" : "=s"(value));
  return value;
}

__attribute__((always_inline)) inline unsigned attribute(Attribute which, int axis) {
  const unsigned index =
      (in_threadgroup(2) * kThreadgroup[1] + in_threadgroup(1)) * kThreadgroup[0] +
      in_threadgroup(0);
  switch (which) {
    case Attribute::thread_position_in_grid:
      return threadgroup_in_grid(axis) * kThreadgroup[axis] + in_threadgroup(axis);
    case Attribute::thread_position_in_threadgroup:
      return in_threadgroup(axis);
    case Attribute::threadgroup_position_in_grid:
      return threadgroup_in_grid(axis);
    case Attribute::thread_index_in_threadgroup:
      return index;
    case Attribute::thread_index_in_simdgroup:
      return index % 32;
    case Attribute::simdgroup_index_in_threadgroup:
      return index / 32;
    default:
      return unknown();
  }
}

inline Bits shuffle(Bits value, unsigned source_lane, int) {
  unsigned low, high;
  asm("; shuffle" : "=v"(low) : "v"(unsigned(value)), "v"(source_lane));
  asm("; shuffle" : "=v"(high) : "v"(unsigned(value >> 32)), "v"(source_lane));
  return Bits(high) << 32 | low;
}

template <typename T>
inline T reduced(Reduction kind, T value, int) {
  asm("; reduce" : "+v"(value) : "s"(int(kind)));
  return value;
}

// The compiler knows that all lanes get the same answer, so a branch on it does not diverge.
inline bool any_lane(bool x, int) { return __builtin_amdgcn_ballot_w32(x) != 0; }

// Each lane's elements of the result depend on all its elements of the operands.
__attribute__((always_inline)) inline void multiply(Product product, const float* a, const float* b,
                                                    float* c, int) {
  const int left = product.m * product.k / 32, right = product.k * product.n / 32;
#pragma clang loop unroll(full)
  for (int i = 0; i < 16; i += 2) {
    const int l = i % left, r = i % right, d = i % (product.m * product.n / 32);
    if (i >= left && i >= right) break;
    asm("; product"
        : "+v"(c[d]), "+v"(c[d + 1])
        : "v"(a[l]), "v"(a[l + 1]), "v"(b[r]), "v"(b[r + 1]));
  }
}

inline void barrier(bool whole_threadgroup, bool fences_memory, int) {
  if (fences_memory) __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "wavefront");
  if (whole_threadgroup) __builtin_amdgcn_s_barrier();
}

// The target has no instruction for these functions, and no library is linked.
inline float opaque(float x) {
  asm("; function" : "+v"(x));
  return x;
}

}  // namespace sim

#define __builtin_log1pf sim::opaque
#define __builtin_tanhf sim::opaque
