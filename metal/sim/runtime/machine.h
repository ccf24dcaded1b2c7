// The state of one simulated launch. Python holds a lock around a launch, so there is only one.
#pragma once

#include <cstdint>

#include "fiber.h"
#include "sim/abi.h"

namespace sim {

constexpr int kLanes = 32;

// These three mirror the ctypes structures in `execute.py`.
struct Buffer {
  const char* name;
  char* data;
  int64_t bytes;
  bool output;
  bool counted;  // false for scalars and shapes, which a GPU keeps in registers
};

struct Counts {
  int64_t device_bytes, matrix_ops, shuffles, barriers;
};

struct Launch {
  Buffer* buffers;
  int64_t buffer_count;
  int64_t grid[3], group[3];
  bool reverse;   // run threadgroups, simdgroups and lanes from last to first
  bool lockstep;  // trust any collective to order a simdgroup's threadgroup memory
  Counts counts;
  char error[512];
};

enum class Wait { kNothing, kShuffle, kReduce, kMultiply, kSimdBarrier, kGroupBarrier, kExited };

// One thread of the threadgroup that is running.
struct Thread {
  Fiber fiber;
  int index;  // in the threadgroup
  Wait wait;
  int line;

  // Operands of the collective that it waits in.
  Bits bits;
  unsigned source;
  Reduction reduction;
  double number;
  bool flag;
  Product product;
  const float *a, *b;
  float* c;

  // How many of each it has passed. Equal counts mean that nothing orders two accesses.
  uint32_t collectives, simd_barriers, group_barriers;
};

inline Launch* launch;
inline Thread* current;

// Ends the launch with a message. Called from a thread or from the scheduler.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace sim
