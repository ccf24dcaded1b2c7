// Kernels are compiled with sanitizer instrumentation but linked without a sanitizer's runtime.
// The calls that the compiler plants before each load and store arrive here instead.
#pragma once

#include "memory.h"

namespace sim {

inline void check(const void* address, int64_t bytes, bool write) {
  if (bytes > 0 && !current->fiber.owns(address)) memory->access(address, bytes, write);
}

}  // namespace sim

#define SIM_HOOKS(n)                                                              \
  void __tsan_read##n(void* address) { sim::check(address, n, false); }           \
  void __tsan_write##n(void* address) { sim::check(address, n, true); }           \
  void __tsan_unaligned_read##n(void* address) { sim::check(address, n, false); } \
  void __tsan_unaligned_write##n(void* address) { sim::check(address, n, true); }

extern "C" {

SIM_HOOKS(1)
SIM_HOOKS(2)
SIM_HOOKS(4)
SIM_HOOKS(8)
SIM_HOOKS(16)

void __tsan_read_range(void* address, size_t bytes) { sim::check(address, bytes, false); }
void __tsan_write_range(void* address, size_t bytes) { sim::check(address, bytes, true); }

void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  sim::check(from, bytes, false);
  sim::check(to, bytes, true);
  return std::memmove(to, from, bytes);
}

void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  return __tsan_memmove(to, from, bytes);
}

void* __tsan_memset(void* to, int value, size_t bytes) {
  sim::check(to, bytes, true);
  return std::memset(to, value, bytes);
}

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

void __ubsan_handle_out_of_bounds(void*, void*) { sim::fault("out-of-bounds index into an array"); }
void __ubsan_handle_divrem_overflow(void*, void*, void*) { sim::fault("integer division by zero"); }

}  // extern "C"
