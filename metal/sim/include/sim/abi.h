// What a compiled kernel may ask of the runtime. Both sides include this.
#pragma once

namespace sim {

using Bits = unsigned long long;

enum class Reduction { kSum, kMax, kMin, kInclusiveSum, kExclusiveSum };

// The hardware that multiplies. Each has its own layout of lanes.
enum class Unit {
  kSimdgroupMatrix,  // exact 8x8 tiles
  kTensorOp,         // fragments of 16x16, with operands of 11 bits
  kTensorCore,       // CUDA's mma.m16n8k8, with operands of 11 bits
};

// c = a @ b (+ c), where each lane passes its own elements of the three.
struct Product {
  int m, n, k;
  bool transpose_a, transpose_b, accumulate;
  Unit unit;
};

// Metal's kernel attributes, as the simulator derives them from the grid.
enum class Attribute {
  thread_position_in_grid,
  thread_position_in_threadgroup,
  threadgroup_position_in_grid,
  threadgroups_per_grid,
  threads_per_grid,
  threads_per_threadgroup,
  dispatch_threads_per_threadgroup,
  thread_index_in_simdgroup,
  thread_index_in_threadgroup,
  simdgroup_index_in_threadgroup,
  simdgroups_per_threadgroup,
  threads_per_simdgroup,
  thread_execution_width,
};

void kernel_entry();  // defined with the kernel

void* buffer(int index);
unsigned attribute(Attribute which, int axis = 0);
void* threadgroup_variable(int index, Bits bytes);
void require(bool condition, const char* complaint);

// Each of these returns once every lane of the simdgroup has made the call at the same line.
Bits shuffle(Bits value, unsigned source_lane, int line);
double reduce(Reduction kind, double value, bool single_precision, int line);
void multiply(Product product, const float* a, const float* b, float* c, int line);
void barrier(bool whole_threadgroup, bool fences_memory, int line);

}  // namespace sim
