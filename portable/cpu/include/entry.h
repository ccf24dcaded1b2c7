// A kernel's file ends with `MK_KERNEL(Struct, function)`, for `bool function(const Struct&)`.
//
// The build defines MK_SCHEMA from the kernel's schema in Python. If that differs from the struct
// in any field's name, type or place, or in its size, the file does not compile.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "pool.h"
#include "stop.h"
#include "tensor.h"

MK_EXPORT void mk_share_pool(std::atomic<mk::Pool*>* place) { mk::Pool::place = place; }

#define MK_FIELD(type, name, offset)                                              \
  static_assert(std::is_same_v<decltype(std::declval<Arguments>().name), type> && \
                    offsetof(Arguments, name) == offset,                          \
                "the schema and the struct disagree on `" #name "`");

#define MK_KERNEL(Struct, function)                                                              \
  MK_EXPORT bool mk_run(const void* arguments, const mk::StopFlag* stop) {                       \
    using Arguments = Struct;                                                                    \
    MK_SCHEMA                                                                                    \
    static_assert(sizeof(Arguments) == MK_SCHEMA_BYTES, "the schema lacks a field of " #Struct); \
    mk::current_stop = stop;                                                                     \
    try {                                                                                        \
      return function(*static_cast<const Arguments*>(arguments));                                \
    } catch (...) {                                                                              \
      return false;                                                                              \
    }                                                                                            \
  }
