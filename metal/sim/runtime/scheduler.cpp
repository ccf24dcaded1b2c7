// Runs a kernel's grid: one threadgroup at a time, with a fiber for each of its threads.
//
// A simdgroup runs as far ahead as it can, to a threadgroup barrier or to its end. Within it, each
// lane runs alone from one collective to the next.
#include <cstdarg>
#include <cstdio>
#include <memory>

#include "collectives.h"
#include "hooks.h"

namespace sim {
namespace {

struct Aborted {};

int64_t group_position[3], group_size[3];  // a threadgroup at the grid's edge may be partial

int64_t groups_along(int axis) { return (launch->grid[axis] - 1) / launch->group[axis] + 1; }

int threads_in_group() { return group_size[0] * group_size[1] * group_size[2]; }

int64_t ordered(int64_t i, int64_t count) { return launch->reverse ? count - 1 - i : i; }

void suspend(Wait wait, int line) {
  current->wait = wait;
  current->line = line;
  current->fiber.yield();
}

void thread_main() {
  for (;;) {
    suspend(Wait::kExited, 0);
    kernel_entry();
  }
}

void run_thread(Thread& thread) {
  current = &thread;
  thread.fiber.resume();
  current = nullptr;
  if (launch->error[0]) throw Aborted();
}

// Returns true if it stopped at a threadgroup barrier, and false if every lane has exited.
bool run_simdgroup(Thread* threads, int count) {
  for (;;) {
    Lanes lanes = {};
    const Thread* any = nullptr;
    for (int i = 0; i < count; ++i) {
      Thread& thread = threads[ordered(i, count)];
      if (thread.wait != Wait::kExited) run_thread(thread);
      if (thread.wait == Wait::kExited) continue;
      if (any && (any->wait != thread.wait || any->line != thread.line)) {
        fault("divergent lanes wait in collectives at lines %d and %d", any->line, thread.line);
      }
      any = lanes[thread.index % kLanes] = &thread;
    }
    if (!any) return false;

    if (any->wait == Wait::kShuffle) resolve_shuffle(lanes);
    if (any->wait == Wait::kReduce) resolve_reduce(lanes, *any);
    if (any->wait == Wait::kMultiply) resolve_multiply(lanes, *any);
    const bool whole_group = any->wait == Wait::kGroupBarrier;
    const bool is_barrier = whole_group || any->wait == Wait::kSimdBarrier;
    launch->counts.barriers += is_barrier;
    for (Thread* lane : lanes) {
      if (!lane) continue;
      ++lane->collectives;
      lane->simd_barriers += is_barrier && lane->flag;
      lane->group_barriers += whole_group && lane->flag;
    }
    if (whole_group) return true;
  }
}

void run_threadgroup(Thread* threads) {
  const int count = threads_in_group(), simdgroups = (count - 1) / kLanes + 1;
  memory->begin_threadgroup();
  for (Thread* thread = threads; thread < threads + count; ++thread) {
    thread->wait = Wait::kNothing;
    thread->collectives = thread->simd_barriers = thread->group_barriers = 0;
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (int i = 0; i < simdgroups; ++i) {
      const int first = ordered(i, simdgroups) * kLanes;
      waiting |= run_simdgroup(threads + first, std::min(kLanes, count - first));
    }
    for (int i = 1; waiting && i < count; ++i) {
      if (threads[i].wait != threads[0].wait || threads[i].line != threads[0].line) {
        fault("divergent threads: 0 and %d do not reach the same threadgroup barrier", i);
      }
    }
  }
}

void run_grid() {
  Memory space;
  memory = &space;
  const int capacity = launch->group[0] * launch->group[1] * launch->group[2];
  const auto threads = std::make_unique<Thread[]>(capacity);
  for (int i = 0; i < capacity; ++i) {
    current = &threads[i];
    current->index = i;
    current->fiber.start(thread_main);
  }
  current = nullptr;

  const int64_t groups = groups_along(0) * groups_along(1) * groups_along(2);
  for (int64_t i = 0; i < groups; ++i) {
    int64_t rest = ordered(i, groups);
    for (int axis = 0; axis < 3; ++axis) {
      group_position[axis] = rest % groups_along(axis);
      rest /= groups_along(axis);
      const int64_t remaining = launch->grid[axis] - group_position[axis] * launch->group[axis];
      group_size[axis] = std::min(launch->group[axis], remaining);
    }
    run_threadgroup(threads.get());
  }
  space.copy_outputs();
}

}  // namespace

void fault(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char message[400];
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  if (!current) {
    std::snprintf(launch->error, sizeof launch->error, "%s", message);
    throw Aborted();
  }
  constexpr Attribute where = Attribute::thread_position_in_grid;
  std::snprintf(launch->error, sizeof launch->error, "%s, in thread (%u, %u, %u)", message,
                attribute(where, 0), attribute(where, 1), attribute(where, 2));
  for (;;) current->fiber.yield();
}

void* buffer(int index) { return memory->start(index); }

void* threadgroup_variable(int index, Bits bytes) { return memory->variable(index, bytes); }

unsigned attribute(Attribute which, int axis) {
  const int index = current->index;
  const auto local = [&] {
    const int64_t below = axis == 0 ? 1 : axis == 1 ? group_size[0] : group_size[0] * group_size[1];
    return index / below % group_size[axis];
  };
  switch (which) {
    case Attribute::thread_position_in_grid:
      return group_position[axis] * launch->group[axis] + local();
    case Attribute::thread_position_in_threadgroup:
      return local();
    case Attribute::threadgroup_position_in_grid:
      return group_position[axis];
    case Attribute::threadgroups_per_grid:
      return groups_along(axis);
    case Attribute::threads_per_grid:
      return launch->grid[axis];
    case Attribute::threads_per_threadgroup:
      return group_size[axis];
    case Attribute::dispatch_threads_per_threadgroup:
      return launch->group[axis];
    case Attribute::thread_index_in_simdgroup:
      return index % kLanes;
    case Attribute::thread_index_in_threadgroup:
      return index;
    case Attribute::simdgroup_index_in_threadgroup:
      return index / kLanes;
    case Attribute::simdgroups_per_threadgroup:
      return (threads_in_group() - 1) / kLanes + 1;
    case Attribute::threads_per_simdgroup:
    case Attribute::thread_execution_width:
      break;
  }
  return kLanes;
}

void require(bool condition, const char* complaint) {
  if (!condition) fault("%s", complaint);
}

Bits shuffle(Bits value, unsigned source_lane, int line) {
  current->bits = value;
  current->source = source_lane;
  suspend(Wait::kShuffle, line);
  return current->bits;
}

double reduce(Reduction kind, double value, bool single_precision, int line) {
  current->reduction = kind;
  current->number = value;
  current->flag = single_precision;
  suspend(Wait::kReduce, line);
  return current->number;
}

void multiply(Product product, const float* a, const float* b, float* c, int line) {
  current->product = product;
  current->a = a;
  current->b = b;
  current->c = c;
  suspend(Wait::kMultiply, line);
}

void barrier(bool whole_threadgroup, bool fences_memory, int line) {
  current->flag = fences_memory;
  suspend(whole_threadgroup ? Wait::kGroupBarrier : Wait::kSimdBarrier, line);
}

}  // namespace sim

extern "C" __attribute__((visibility("default"))) void sim_launch(sim::Launch* launch) {
  sim::launch = launch;
  try {
    sim::run_grid();
  } catch (const sim::Aborted&) {
  } catch (const std::bad_alloc&) {
    std::snprintf(launch->error, sizeof launch->error, "the simulator ran out of memory");
  }
}
