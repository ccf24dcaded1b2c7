// Reductions over a threadgroup of `Groups` simdgroups. All its threads get the same result.
#include "../basics.h"

namespace mk {

// A thread's place in its threadgroup.
struct Member {
  uint group, lane;
};

// A barrier must pass before `partial`, which holds a float for each simdgroup, is used again.
template <int Groups>
MK_INLINE float threadgroup_sum(float x, threadgroup float* partial, Member member) {
  x = simd_sum(x);
  if (Groups == 1) return x;
  if (member.lane == 0) partial[member.group] = x;
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  float total = 0.0f;
  MK_UNROLL
  for (int group = 0; group < Groups; ++group) total += partial[group];
  return total;
}

template <int Groups>
MK_INLINE float threadgroup_max(float x, threadgroup float* partial, Member member) {
  x = simd_max(x);
  if (member.lane == 0) partial[member.group] = x;
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  MK_UNROLL
  for (int group = 0; group < Groups; ++group) x = metal::max(x, partial[group]);
  return x;
}

}  // namespace mk
